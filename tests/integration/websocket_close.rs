//! Tests that a WebSocket which a drain must cut ends with close frames, between other frames.

use futures::{SinkExt, StreamExt};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::frame::Frame;
use tokio_tungstenite::tungstenite::protocol::frame::coding::{CloseCode, Data, OpCode};
use tokio_tungstenite::{WebSocketStream, accept_async, client_async};

use crate::support::{Service, Signal, Tagway, eventually, in_time};

type Socket = WebSocketStream<TcpStream>;

const CUTS_INSTANCE: &str = "the drain timeout cuts requests off";
const CUTS_ALL: &str = "the drain timeout passed";
const PAYLOAD_LEN: usize = 70_000;

/// A proxy whose only instance is played by the test.
struct Rig {
    tagway: Tagway,
    instance: TcpListener,
}

impl Rig {
    async fn start(drain_timeout: &str) -> Self {
        let launch = Tagway::run().args(&["--drain-timeout", drain_timeout]);
        let tagway = launch.start().await;
        let instance = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let service = Service::at("shop", "a", instance.local_addr().unwrap());
        tagway.register(&service.tags(&["tagway.route=/"])).await;
        tagway.wait_for_instances("shop", 1).await;
        Self { tagway, instance }
    }

    /// Returns the client's end and the instance's. The latter refuses a frame with no mask.
    async fn websocket(&self) -> (Socket, Socket) {
        let stream = TcpStream::connect(self.tagway.address()).await.unwrap();
        let accept = async { accept_async(self.instance.accept().await.unwrap().0).await };
        let both = async { tokio::try_join!(client_async("ws://shop/", stream), accept) };
        let ((client, _), server) = in_time("a WebSocket", both).await.unwrap();
        (client, server)
    }

    /// Returns the client's end of a tunnel for another protocol, and the instance's.
    async fn other_upgrade(&self) -> (TcpStream, TcpStream) {
        let upgrade = "Connection: Upgrade\r\nUpgrade: SPDY/3.1\r\n\r\n";
        let mut client = TcpStream::connect(self.tagway.address()).await.unwrap();
        let request = format!("GET / HTTP/1.1\r\nHost: shop\r\n{upgrade}");
        client.write_all(request.as_bytes()).await.unwrap();
        let accepted = in_time("a request", self.instance.accept()).await;
        let mut server = accepted.unwrap().0;
        skip_head(&mut server).await;
        let response = format!("HTTP/1.1 101 Switching Protocols\r\n{upgrade}");
        server.write_all(response.as_bytes()).await.unwrap();
        skip_head(&mut client).await;
        (client, server)
    }
}

async fn skip_head(stream: &mut TcpStream) {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.push(in_time("a head", stream.read_u8()).await.unwrap());
    }
}

async fn read_to_end(stream: &mut TcpStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    let read = in_time("the end", stream.read_to_end(&mut bytes)).await;
    read.unwrap();
    bytes
}

async fn next(socket: &mut Socket) -> Option<Message> {
    in_time("a message", socket.next())
        .await
        .map(Result::unwrap)
}

/// Expects a close frame, answers it, and expects an orderly end.
async fn expect_going_away(socket: &mut Socket) {
    let message = next(socket).await;
    let Some(Message::Close(Some(close))) = message else {
        panic!("not a close frame: {message:?}");
    };
    assert_eq!(close.code, CloseCode::Away);
    assert_eq!(next(socket).await, None);
}

fn payload() -> Vec<u8> {
    (0..PAYLOAD_LEN).map(|index| index as u8).collect()
}

/// Sends the first half of a large frame, and returns the second.
async fn send_half_a_frame(from: &mut Socket, to: &Socket, mask: Option<[u8; 4]>) -> Vec<u8> {
    let mut frame = Frame::message(payload(), OpCode::Data(Data::Binary), true);
    frame.header_mut().mask = mask;
    let mut bytes = Vec::new();
    frame.format(&mut bytes).unwrap();
    let rest = bytes.split_off(1000);
    from.get_mut().write_all(&bytes).await.unwrap();
    let arrived = in_time("half a frame", to.get_ref().peek(&mut [0])).await;
    assert_eq!(arrived.unwrap(), 1);
    rest
}

#[tokio::test]
async fn every_kind_of_drain_sends_close_frames_after_the_frames_in_flight() {
    for cause in ["deregistration", "stop", "handover"] {
        let mut rig = Rig::start("200ms").await;
        let (mut client, mut server) = rig.websocket().await;
        let (mut idle_client, mut idle_server) = rig.websocket().await;
        let (mut other_client, mut other_server) = rig.other_upgrade().await;
        let upload = send_half_a_frame(&mut client, &server, Some([1, 2, 3, 4])).await;
        let download = send_half_a_frame(&mut server, &client, None).await;
        // A close frame may follow a fragment, although the message is then never completed.
        let fragment = Frame::message(vec![0x88; 300], OpCode::Data(Data::Binary), false);
        idle_server.send(Message::Frame(fragment)).await.unwrap();

        let mut old = None;
        match cause {
            "deregistration" => rig.tagway.deregister("shop", "a").await,
            "stop" => rig.tagway.process.signal(Signal::SIGTERM),
            _ => old = Some(rig.tagway.upgrade(&[]).await),
        }
        // The instance has not answered its close frame yet, and the client does not wait for that.
        expect_going_away(&mut idle_client).await;
        expect_going_away(&mut idle_server).await;

        client.get_mut().write_all(&upload).await.unwrap();
        server.get_mut().write_all(&download).await.unwrap();
        for socket in [&mut client, &mut server] {
            assert_eq!(next(socket).await, Some(Message::binary(payload())));
            expect_going_away(socket).await;
        }
        assert_eq!(read_to_end(&mut other_client).await, b"", "{cause}");
        assert_eq!(read_to_end(&mut other_server).await, b"", "{cause}");
        let process = old.as_ref().unwrap_or(&rig.tagway.process);
        let says_so = |log: String| log.contains(CUTS_INSTANCE) || log.contains(CUTS_ALL);
        eventually("the cut in the log", async || says_so(process.log())).await;
    }
}

#[tokio::test]
async fn a_stream_of_large_fragmented_messages_is_closed_cleanly() {
    let rig = Rig::start("200ms").await;
    let (mut client, server) = rig.websocket().await;
    let (mut sink, mut stream) = server.split();
    let flood = async {
        let fragments = [(Data::Binary, false), (Data::Continue, true)];
        for (opcode, is_final) in fragments.into_iter().cycle() {
            let frame = Frame::message(payload(), OpCode::Data(opcode), is_final);
            if sink.send(Message::Frame(frame)).await.is_err() {
                return;
            }
            tokio::task::yield_now().await;
        }
    };
    let whole = Message::binary(payload().repeat(2));
    let receive = async {
        assert_eq!(next(&mut client).await.as_ref(), Some(&whole));
        let leave = rig.tagway.deregister("shop", "a");
        let read = async {
            loop {
                match next(&mut client).await {
                    Some(Message::Close(close)) => return close.unwrap().code,
                    message => assert!(message.as_ref() == Some(&whole)),
                }
            }
        };
        assert_eq!(tokio::join!(leave, read).1, CloseCode::Away);
        assert_eq!(next(&mut client).await, None);
    };
    let all = async { tokio::join!(flood, receive, stream.next()) };
    let ((), (), heard) = in_time("the WebSocket to close", all).await;
    assert!(matches!(heard, Some(Ok(Message::Close(_)))), "{heard:?}");
}

#[tokio::test]
async fn an_instance_that_dies_in_its_drain_is_closed_for_unless_it_dies_inside_a_frame() {
    let rig = Rig::start("1h").await;
    // A crash outside a drain is not made to look orderly.
    let (mut client, server) = rig.websocket().await;
    drop(server);
    assert_eq!(read_to_end(client.get_mut()).await, b"");

    let (mut client, server) = rig.websocket().await;
    let drain = ["drain", "a", "--force"];
    rig.tagway.command(&drain).await.success();
    drop(server);
    expect_going_away(&mut client).await;
    rig.tagway.command(&["undrain", "a"]).await.success();

    let (mut client, server) = rig.websocket().await;
    let (mut reset_client, reset_server) = rig.websocket().await;
    let (mut cut_client, mut cut_server) = rig.websocket().await;
    let (mut polite_client, mut polite_server) = rig.websocket().await;
    send_half_a_frame(&mut cut_server, &cut_client, None).await;
    // A socket that is closed with unread input sends a reset.
    reset_client.send(Message::text("unread")).await.unwrap();
    reset_server.get_ref().peek(&mut [0]).await.unwrap();
    rig.tagway.deregister("shop", "a").await;
    eventually("the drain to begin", async || {
        rig.tagway.read("/v1/services/shop").await["draining"][0].is_object()
    })
    .await;

    polite_server.close(None).await.unwrap();
    drop((server, reset_server, cut_server, polite_server));
    expect_going_away(&mut client).await;
    expect_going_away(&mut reset_client).await;
    assert_eq!(read_to_end(cut_client.get_mut()).await.len(), 1000);
    // The instance's own close frame is the only one.
    assert_eq!(read_to_end(polite_client.get_mut()).await, [0x88, 0]);
}

#[tokio::test]
async fn a_frame_that_never_ends_does_not_hold_up_a_stop() {
    let mut rig = Rig::start("200ms").await;
    let (mut client, mut server) = rig.websocket().await;
    send_half_a_frame(&mut server, &client, None).await;
    rig.tagway.process.signal(Signal::SIGTERM);
    assert!(rig.tagway.process.exited().await.success());
    assert_eq!(read_to_end(client.get_mut()).await.len(), 1000);
}
