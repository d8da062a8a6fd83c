//! Tests NTLM and Negotiate. They log in a connection, not a request, so an upstream connection
//! that uses them must belong to one client.

use super::rig::{Instance, Manner, Pair, Peer, Rig, service};

const SCHEMES: [&str; 3] = ["NTLM", "Negotiate", "ntlm"];
/// A long idle timeout, so that a connection closes only when its client leaves.
const CONFIG: &str = "[upstream]\nidle_timeout = '1h'\nslow_start = '0s'\n";

for_every_client!(
    a_login_stays_on_one_connection_in_a_pool_of_several,
    a_logged_in_connection_serves_no_other_client,
    a_logged_in_connection_closes_when_its_client_leaves,
    other_schemes_leave_the_connection_to_all,
);

/// The number of the instance's connection that the request comes on.
async fn exchange(rig: &Rig, client: &mut Peer, fields: &str, reply: &str) -> usize {
    client.send(&format!("GET /\n{fields}"), b"");
    let call = rig.instance.next().await;
    let connection = call.connection;
    call.answer(reply, "text").await;
    assert_eq!(client.reply().await.start[..3], reply[..3]);
    assert_eq!(client.body().await.text(), "text");
    connection
}

async fn log_in(rig: &Rig, scheme: &str) -> (Peer, usize) {
    let mut client = rig.client().await;
    let challenge = format!("401\nwww-authenticate: {scheme}");
    let step = |token| format!("authorization: {scheme} {token}");
    exchange(rig, &mut client, "", &challenge).await;
    let hello = exchange(rig, &mut client, &step("hello"), &challenge).await;
    let proof = exchange(rig, &mut client, &step("proof"), "200").await;
    assert_eq!(hello, proof, "{scheme} changed connections midway");
    (client, proof)
}

async fn a_login_stays_on_one_connection_in_a_pool_of_several(pair: Pair) {
    let instance = Instance::start(pair.instance, Manner::Plain).await;
    let mut config = CONFIG.to_owned();
    for id in ["b", "c", "d"] {
        config += &service(id, instance.another_address().await, pair.instance, "");
    }
    let rig = Rig::around(instance, pair.client, &config, "").await;
    for scheme in SCHEMES {
        let (mut client, connection) = log_in(&rig, scheme).await;
        for _ in 0..10 {
            assert_eq!(exchange(&rig, &mut client, "", "200").await, connection);
        }
    }
}

async fn a_logged_in_connection_serves_no_other_client(pair: Pair) {
    let rig = Rig::with(pair, CONFIG, "").await;
    for scheme in SCHEMES {
        let (mut ann, anns) = log_in(&rig, scheme).await;
        let strangers = exchange(&rig, &mut rig.client().await, "", "401").await;
        assert_ne!(strangers, anns, "{scheme}");
        let (mut bob, bobs) = log_in(&rig, scheme).await;
        assert_ne!(bobs, anns, "{scheme}");
        assert_eq!(exchange(&rig, &mut ann, "", "200").await, anns);
        assert_eq!(exchange(&rig, &mut bob, "", "200").await, bobs);
    }
}

async fn a_logged_in_connection_closes_when_its_client_leaves(pair: Pair) {
    let rig = Rig::with(pair, CONFIG, "").await;
    for scheme in SCHEMES {
        let (client, connection) = log_in(&rig, scheme).await;
        drop(client);
        rig.instance.wait_for_close(connection).await;
    }
}

async fn other_schemes_leave_the_connection_to_all(pair: Pair) {
    let rig = Rig::with(pair, CONFIG, "").await;
    let mut clients = Vec::new();
    for (index, value) in ["Basic eDp5", "Bearer NTLM", "NTLMish x"]
        .iter()
        .enumerate()
    {
        let mut client = rig.client().await;
        exchange(&rig, &mut client, &format!("authorization: {value}"), "200").await;
        clients.push(client);
        // By the time that a request is logged, it has given its connection back.
        rig.log_lines(index + 1).await;
    }
    exchange(&rig, &mut rig.client().await, "", "200").await;
    assert_eq!(rig.instance.connections(), 1);
}
