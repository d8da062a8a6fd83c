//! Tests the helper that runs a Nomad agent, on which the other tests rely.

use std::fs;

use tokio::net::TcpStream;

use crate::support::{Consul, Job, Nomad, Provider, eventually};

#[tokio::test]
async fn an_agent_leaves_no_task_or_mount_behind() {
    let consul = Consul::start().await;
    let nomad = Nomad::start_on(&consul).await;
    let job = Job::new("shop").provider(Provider::Consul);
    nomad.deploy(&job).await;
    let allocation = nomad.running(&job).await.remove(0);
    let port = consul.get("/v1/catalog/service/shop").await[0]["ServicePort"].take();
    let address = format!("127.0.0.1:{port}");
    assert!(TcpStream::connect(&address).await.is_ok());

    drop(nomad);
    let refused = async || TcpStream::connect(&address).await.is_err();
    eventually("the task's port to close", refused).await;
    let mounts = fs::read_to_string("/proc/mounts").unwrap_or_default();
    assert!(!mounts.contains(&allocation), "{mounts}");
}
