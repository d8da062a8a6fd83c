//! Tests the properties that hold for every exchange, on random exchanges from a fixed seed.

use fastrand::Rng;

use super::rig::{Head, Pair, Peer, Rig, Version};

const SEED: u64 = 1;
const EXCHANGES: usize = 200;
const METHODS: [&str; 8] = [
    "GET", "GET", "HEAD", "POST", "POST", "PUT", "OPTIONS", "PURGE",
];
const TARGETS: [&str; 4] = ["/", "/api", "/api/a?b=c&d", "/a%2Fb?%zz"];
const STATUSES: [&str; 7] = ["200", "200", "201", "204", "304", "404", "503"];
/// Body sizes. Most are small, and the rest are close to the size of some buffer.
const SIZES: [usize; 12] = [
    0, 1, 20, 20, 300, 1024, 4096, 16_300, 16_385, 32_769, 65_536, 150_000,
];
const END_TO_END: [&str; 6] = [
    "content-type: text/plain",
    "cache-control: no-cache",
    "x-empty: ",
    "x-odd: a: b,  c",
    "x-twice: 1\nx-twice: 2",
    "set-cookie: a=1\nset-cookie: b=2",
];
/// HTTP/2 and HTTP/3 have no way to send these fields.
const HOP_BY_HOP: [&str; 5] = [
    "connection: keep-alive, X-Hop\nx-hop: 1",
    "x-hop: 1\nconnection: keep-alive\nconnection: x-hop",
    "keep-alive: timeout=5",
    "proxy-connection: keep-alive",
    "upgrade: h2c",
];
const NONSENSE: [&str; 12] = [
    "",
    "SSH-2.0-OpenSSH\r\n\r\n",
    "HTTP/1.1 200 OK\r\nContent-",
    "HTTP/1.1 2000 OK\r\nContent-Length: 0\r\n\r\n",
    "HTTP/1.1 101 Switching Protocols\r\n\r\n",
    "HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n",
    "HTTP/1.1 200 OK\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nab",
    "HTTP/1.1 200 OK\r\nContent-Length: -1\r\n\r\n",
    "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nshort",
    "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nab\r\n",
    "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n",
    "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nabXX0\r\n\r\n",
];

for_every_pair!(messages_arrive_whole_and_without_hop_by_hop_fields);
for_every_client!(
    nonsense_from_an_instance_is_a_502_or_a_visibly_cut_reply,
    a_reply_arrives_whole_however_it_is_framed,
);

struct Message {
    /// The start, and the fields that must arrive.
    head: String,
    hop_by_hop: &'static str,
    body: Vec<u8>,
    /// `None` for a body that is sent at once, with its length.
    part_size: Option<usize>,
}

fn one<T: Copy>(rng: &mut Rng, of: &[T]) -> T {
    of[rng.usize(..of.len())]
}

impl Message {
    fn draw(rng: &mut Rng, start: &str, has_body: bool, sender: Version) -> Self {
        let fields = Vec::from_iter(END_TO_END.into_iter().filter(|_| rng.bool()));
        let mut body = vec![0; if has_body { one(rng, &SIZES) } else { 0 }];
        rng.fill(&mut body);
        let has_hop_by_hop = sender == Version::Http1 && rng.bool();
        Self {
            head: format!("{start}\n{}", fields.join("\n")),
            hop_by_hop: if has_hop_by_hop {
                one(rng, &HOP_BY_HOP)
            } else {
                ""
            },
            part_size: (has_body && rng.bool()).then(|| rng.usize(1000..70_000)),
            body,
        }
    }

    fn send(&self, peer: &mut Peer) {
        let head = format!("{}\n{}", self.head, self.hop_by_hop);
        let Some(size) = self.part_size else {
            return peer.send(&head, &self.body);
        };
        peer.begin(&head);
        for part in self.body.chunks(size) {
            peer.send_part(part);
        }
        peer.end("");
    }

    fn assert_head(&self, received: &Head) {
        let sent = Head::parse(&self.head);
        let values = |head: &Head, name: &str| {
            Vec::from_iter(head.fields.iter().filter(|field| field.0 == name).cloned())
        };
        // An HTTP/1 status has a reason after it.
        let start = if received.is_reply() {
            &received.start[..3]
        } else {
            &received.start
        };
        assert_eq!(start, sent.start);
        for (name, _) in &sent.fields {
            assert_eq!(values(received, name), values(&sent, name));
        }
        for name in ["x-hop", "keep-alive", "proxy-connection", "upgrade"] {
            assert_eq!(received.get(name), None, "{received:?}");
        }
        assert!(!received.lists("connection", "x-hop"), "{received:?}");
    }

    async fn assert_body(&self, receiver: &mut Peer) {
        let body = receiver.body().await;
        assert_eq!((body.is_whole, body.bytes.len()), (true, self.body.len()));
        assert!(body.bytes == self.body, "the body was changed");
    }
}

async fn messages_arrive_whole_and_without_hop_by_hop_fields(pair: Pair) {
    let (rig, mut rng) = (Rig::start(pair).await, Rng::with_seed(SEED));
    let mut client = rig.client().await;
    for number in 0..EXCHANGES {
        let (method, status) = (one(&mut rng, &METHODS), one(&mut rng, &STATUSES));
        let start = format!("{method} {}", one(&mut rng, &TARGETS));
        let has_body = matches!(method, "POST" | "PUT") || rng.u8(..20) == 0;
        let request = Message::draw(&mut rng, &start, has_body, pair.client);
        let has_body = method != "HEAD" && !matches!(status, "204" | "304");
        let reply = Message::draw(&mut rng, status, has_body, pair.instance);
        println!("exchange {number}: {start}, {status}");

        request.send(&mut client);
        let mut call = rig.instance.next().await;
        request.assert_head(&call.head);
        request.assert_body(&mut call).await;
        if rng.u8(..8) == 0 {
            call.send("103\nlink: </a>", b"");
        }
        reply.send(&mut call);
        call.keep();
        let head = client.reply().await;
        reply.assert_head(&head);
        if method != "HEAD" {
            reply.assert_body(&mut client).await;
        }
        if head.lists("connection", "close") || rng.u8(..10) == 0 {
            client = rig.client().await;
        }
    }
}

async fn nonsense_from_an_instance_is_a_502_or_a_visibly_cut_reply(pair: Pair) {
    let rig = Rig::start(pair).await;
    for nonsense in NONSENSE {
        // A POST, which is not retried.
        let (mut client, mut call) = rig.ask("POST /").await;
        call.socket().write(nonsense);
        drop(call);
        match client.head().await {
            Some(head) if head.status() == 200 => {
                assert!(!client.body().await.is_whole, "{nonsense:?} looks whole");
            }
            Some(head) => head.assert_own(502),
            // A close or a reset may overtake the head of a reply that is cut.
            None => assert!(nonsense.starts_with("HTTP/1.1 200 OK"), "{nonsense:?}"),
        }
    }
    rig.assert_records(&[502; NONSENSE.len()]).await;
}

async fn a_reply_arrives_whole_however_it_is_framed(pair: Pair) {
    let rig = Rig::start(pair).await;
    let chunks = "Transfer-Encoding: chunked\r\n\r\n2;a=b\r\nbo\r\n2\r\ndy\r\n0\r\n\r\n";
    for reply in [
        "HTTP/1.1 200 OK\r\n\r\nbody",
        "HTTP/1.0 200 OK\r\n\r\nbody",
        "HTTP/1.0 200 OK\r\nContent-Length: 4\r\n\r\nbody",
        &format!("HTTP/1.1 200 OK\r\nConnection: close\r\n{chunks}"),
        &format!("HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 3\r\n{chunks}"),
    ] {
        let (mut client, mut call) = rig.ask("GET /").await;
        call.socket().write(reply);
        drop(call);
        assert_eq!(client.success().await, "body", "{reply:?}");
    }
}
