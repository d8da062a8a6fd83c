//! Tests HTTP/2 clients whose frames come in bursts, or late. The tests write the frames by hand.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::rig::{Pair, Rig, Version, soon};
use crate::support::{Signal, eventually};

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const WINDOW_UPDATE: u8 = 8;
const END_STREAM: u8 = 1;
const END_HEADERS: u8 = 4;
const CANCEL: [u8; 4] = 8u32.to_be_bytes();
/// The header blocks of `GET http://a/` and `POST http://a/`.
const GET: &[u8] = b"\x82\x86\x84\x01\x01a";
const POST: &[u8] = b"\x83\x86\x84\x01\x01a";

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    let length = u32::try_from(payload.len()).unwrap().to_be_bytes();
    [&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

/// Sends the preface, which opens both windows wide, and `frames` in one write.
async fn start(frames: &[u8]) -> (Rig, TcpStream) {
    let rig = Rig::start(Pair {
        client: Version::Http2,
        instance: Version::Http1,
    })
    .await;
    let mut socket = TcpStream::connect(rig.tagway.address()).await.unwrap();
    let preface = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
    let settings = frame(SETTINGS, 0, 0, b"\0\x04\x40\0\0\0");
    let window = frame(WINDOW_UPDATE, 0, 0, b"\x40\0\0\0");
    let bytes = [preface, &settings[..], &window, frames].concat();
    socket.write_all(&bytes).await.unwrap();
    (rig, socket)
}

/// The length of the next response's body. Each frame of it is acknowledged.
async fn read_body(socket: &mut TcpStream) -> usize {
    let mut total = 0;
    loop {
        let mut head = [0; 9];
        soon("a frame", socket.read_exact(&mut head)).await.unwrap();
        let length = u32::from_be_bytes([0, head[0], head[1], head[2]]);
        let mut payload = vec![0; length as usize];
        socket.read_exact(&mut payload).await.unwrap();
        if head[3] == DATA {
            total += payload.len();
            if head[4] & END_STREAM != 0 {
                return total;
            }
            let update = frame(WINDOW_UPDATE, 0, 0, &length.to_be_bytes());
            socket.write_all(&update).await.unwrap();
        }
    }
}

#[tokio::test]
async fn a_burst_of_cancelled_requests_reaches_no_instance_and_spares_the_connection() {
    let mut frames = Vec::new();
    for stream in (1..200).step_by(2) {
        frames.extend(frame(HEADERS, END_HEADERS | END_STREAM, stream, GET));
        frames.extend(frame(RST_STREAM, 0, stream, &CANCEL));
    }
    frames.extend(frame(HEADERS, END_HEADERS | END_STREAM, 201, POST));
    let (rig, mut socket) = start(&frames).await;
    let call = rig.instance.next().await;
    assert_eq!(call.head.start, "POST /");
    call.answer("200", "kept").await;
    assert_eq!(read_body(&mut socket).await, 4);
    rig.log_lines(101).await;
    assert_eq!(rig.requests(&[r#"code="499""#]).await, 100);
}

#[tokio::test]
async fn an_upload_in_thousands_of_small_frames_arrives() {
    let frames = [
        frame(HEADERS, END_HEADERS, 1, POST),
        frame(DATA, 0, 1, b"0123456789").repeat(5000),
        frame(DATA, END_STREAM, 1, b""),
    ];
    let (rig, mut socket) = start(&frames.concat()).await;
    let received = rig.instance.next().await.answer("200", "kept").await;
    assert_eq!(received.len(), 50_000);
    assert_eq!(read_body(&mut socket).await, 4);
}

#[tokio::test]
async fn a_download_that_is_still_in_the_kernel_outlasts_a_stop() {
    const SIZE: usize = 512 << 10;
    let (mut rig, mut socket) = start(&frame(HEADERS, END_HEADERS | END_STREAM, 1, GET)).await;
    let call = rig.instance.next().await;
    call.answer("200", &"a".repeat(SIZE)).await;
    rig.assert_records(&[200]).await;
    rig.tagway.process.signal(Signal::SIGTERM);
    // Linux shows tagway's socket in FIN_WAIT1 once it is closed with bytes still to send.
    let closing = format!(":{:04X} 04 ", socket.local_addr().unwrap().port());
    let is_closing = async || {
        std::fs::read_to_string("/proc/net/tcp")
            .unwrap()
            .contains(&closing)
    };
    eventually("tagway to close its side", is_closing).await;
    assert_eq!(read_body(&mut socket).await, SIZE);
    drop(socket);
    assert!(rig.tagway.process.exited().await.success());
}
