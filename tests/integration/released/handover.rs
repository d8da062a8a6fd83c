//! Tests `--upgrade` to and from the release. The tests play the release's side.
//!
//! The tests use no Pingora, so that a change in its `Fds` message shows here. That message is the
//! listeners' names with spaces between, and their descriptors in the same order as `SCM_RIGHTS`.

use std::collections::BTreeMap;
use std::fs;
use std::io::{IoSlice, IoSliceMut};
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsRawFd, RawFd};
use std::path::{Path, PathBuf};

use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, SockaddrIn};
use nix::sys::socket::{getsockname, recvmsg, sendmsg};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Interest};
use tokio::net::{UnixListener, UnixStream};

use super::fixture;
use crate::support::{Launch, Tagway, eventually_some, in_time};

/// A proxy with the listeners `web` and `db`, as recorded, and a UDP listener. The release knows no
/// UDP, so it neither sends that socket nor may be sent it.
fn launch() -> Launch {
    Tagway::run()
        .args(&["--listen-tcp", "db=127.0.0.1:0"])
        .args(&["--listen-udp", "dns=127.0.0.1:0"])
}

fn addresses(tagway: &Tagway) -> BTreeMap<String, SocketAddr> {
    BTreeMap::from([
        ("web".into(), tagway.listener("web")),
        ("db".into(), tagway.listener("db")),
        ("(admin)".into(), tagway.admin_address()),
    ])
}

/// The socket on which the sender of `request` waits for the listeners.
fn inbox(folder: &Path, request: &str) -> PathBuf {
    let number = request.strip_prefix("tagway-handover 1 ").expect(request);
    let number: u32 = number.strip_suffix('\n').unwrap().parse().unwrap();
    folder.join(format!("{number:08x}"))
}

async fn connect(path: &Path) -> UnixStream {
    let what = format!("{} to listen", path.display());
    eventually_some(&what, async || UnixStream::connect(path).await.ok()).await
}

/// Reads one `Fds` message, and returns the address of each listener in it.
fn receive_listeners(stream: &UnixStream) -> nix::Result<BTreeMap<String, SocketAddr>> {
    let (mut text, mut control) = ([0; 2048], nix::cmsg_space!([RawFd; 32]));
    let mut buffers = [IoSliceMut::new(&mut text)];
    let flags = MsgFlags::empty();
    let message = recvmsg::<()>(stream.as_raw_fd(), &mut buffers, Some(&mut control), flags)?;
    let Some(ControlMessageOwned::ScmRights(descriptors)) = message.cmsgs()?.next() else {
        panic!("the message has no descriptors");
    };
    let length = message.bytes;
    let names: Vec<_> = str::from_utf8(&text[..length])
        .unwrap()
        .split(' ')
        .collect();
    assert_eq!(names.len(), descriptors.len(), "{names:?}");
    let mut listeners = BTreeMap::new();
    for (name, descriptor) in names.into_iter().zip(descriptors) {
        let address: SockaddrIn = getsockname(descriptor)?;
        listeners.insert(name.to_owned(), address.into());
        nix::unistd::close(descriptor)?;
    }
    Ok(listeners)
}

#[tokio::test]
async fn the_release_takes_over_from_this_version() {
    let mut tagway = launch().start().await;
    let (folder, request) = (
        tagway.state_dir().join("handover"),
        fixture("handover/request"),
    );
    let mut control = connect(&folder.join("control.sock")).await;
    let inbox = UnixListener::bind(inbox(&folder, &request)).unwrap();

    control.write_all(request.as_bytes()).await.unwrap();
    let (sender, _) = in_time("the sender", inbox.accept()).await.unwrap();
    let received = sender.async_io(Interest::READABLE, || Ok(receive_listeners(&sender)?));
    let listeners = in_time("the listeners", received).await.unwrap();
    assert_eq!(listeners, addresses(&tagway));

    let serving = fixture("handover/serving");
    control.write_all(serving.as_bytes()).await.unwrap();
    let mut rest = Vec::new();
    in_time("the hang-up", control.read_to_end(&mut rest))
        .await
        .unwrap();
    assert!(rest.is_empty(), "{rest:?}");
    assert!(tagway.process.exited().await.success());
}

#[tokio::test]
async fn this_version_takes_over_from_the_release() {
    let launch = launch().args(&["--upgrade"]);
    let folder = launch.state_dir().join("handover");
    fs::create_dir_all(&folder).unwrap();
    let control = UnixListener::bind(folder.join("control.sock")).unwrap();
    let names = fixture("handover/listeners");
    let (mut sockets, mut lent) = (Vec::new(), BTreeMap::new());
    for name in names.split(' ') {
        let socket = TcpListener::bind("127.0.0.1:0").unwrap();
        socket.set_nonblocking(true).unwrap();
        lent.insert(name.to_owned(), socket.local_addr().unwrap());
        sockets.push(socket);
    }

    let release = async move {
        let mut request = String::new();
        // A caller that sends nothing was only checking whether a process is listening.
        let mut caller = loop {
            let mut caller = BufReader::new(control.accept().await.unwrap().0);
            if caller.read_line(&mut request).await.unwrap() > 0 {
                break caller;
            }
        };
        let inbox = connect(&inbox(&folder, &request)).await;
        let descriptors: Vec<_> = sockets.iter().map(AsRawFd::as_raw_fd).collect();
        let text = [IoSlice::new(names.as_bytes())];
        let rights = [ControlMessage::ScmRights(&descriptors)];
        sendmsg::<()>(inbox.as_raw_fd(), &text, &rights, MsgFlags::empty(), None).unwrap();
        let mut answer = String::new();
        caller.read_line(&mut answer).await.unwrap();
        drop(control);
        answer
    };
    let (tagway, answer) = tokio::join!(launch.start(), in_time("the hand-over", release));

    assert_eq!(answer, fixture("handover/serving"));
    assert_eq!(addresses(&tagway), lent);
    assert_eq!(tagway.answerer("/").await, "404");
}
