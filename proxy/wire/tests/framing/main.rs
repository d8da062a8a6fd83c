//! Tests of HTTP/1 framing: round trips, and comparisons with hyper's and Pingora's parsers.

mod inputs;
mod peers;
mod properties;

use fastrand::Rng;
use tagway_wire::{Error, MAX_HEADERS, RequestHead, ResponseHead};

use peers::{Seen, hyper_reads, pingora_reads};
use properties::{Message, check, read, write};

const CASES: usize = 3000;

fn seen(messages: &[Message<RequestHead>]) -> Vec<Seen> {
    let seen = |it: &Message<RequestHead>| (it.head.method.to_string(), it.body.clone());
    messages.iter().map(seen).collect()
}

#[test]
fn any_split_parses_alike_and_encoding_changes_nothing() {
    let (mut rng, mut requests, mut responses) = (Rng::with_seed(1), 0, 0);
    for _ in 0..CASES {
        let piece_size = rng.usize(1..20);
        requests += check::<RequestHead>(&inputs::requests(&mut rng), piece_size)
            .messages
            .len();
        responses += check::<ResponseHead>(&inputs::responses(&mut rng), piece_size)
            .messages
            .len();
    }
    assert!(
        requests > CASES / 2 && responses > CASES / 2,
        "{requests} {responses}"
    );
}

#[test]
fn ambiguous_framing_is_refused_and_not_just_waited_on() {
    for body in inputs::AMBIGUOUS_BODIES {
        let transcript = check::<RequestHead>(&inputs::message("POST / HTTP/1.1", "", body), 1);
        assert_eq!(transcript.messages, [], "{body:?}");
        assert!(
            transcript.error.is_some_and(|it| it != Error::Truncated),
            "{body:?}"
        );
    }
}

#[test]
fn the_limits_on_a_head_are_exact() {
    let error = |head: &str, max_size| read::<RequestHead>(head.as_bytes(), 7, max_size).error;
    let head = "GET / HTTP/1.0\r\n\r\n";
    assert_eq!(error(head, head.len()), None);
    assert_eq!(error(head, head.len() - 1), Some(Error::HeadTooLarge));
    assert_eq!(error(&"\n".repeat(20), 10), Some(Error::HeadTooLarge));
    let with_headers = |count| format!("GET / HTTP/1.0\r\n{}\r\n", "a:b\r\n".repeat(count));
    assert_eq!(error(&with_headers(MAX_HEADERS), usize::MAX), None);
    assert_eq!(
        error(&with_headers(MAX_HEADERS + 1), usize::MAX),
        Some(Error::TooManyHeaders)
    );
}

/// Another parser may refuse what tagway accepts, or the reverse. But the two must never both
/// accept the bytes and find different requests.
#[tokio::test]
async fn hyper_and_pingora_never_frame_a_request_differently() {
    let (mut rng, mut compared) = (Rng::with_seed(2), [0, 0]);
    for _ in 0..CASES {
        let bytes = inputs::requests(&mut rng);
        let ours = seen(&read(&bytes, usize::MAX, usize::MAX).messages);
        let by_pingora = Vec::from_iter(pingora_reads(&bytes).await);
        for (count, theirs) in compared
            .iter_mut()
            .zip([hyper_reads(&bytes).await, by_pingora])
        {
            let common = ours.len().min(theirs.len());
            assert_eq!(ours[..common], theirs[..common], "{}", bytes.escape_ascii());
            *count += common;
        }
    }
    assert!(
        compared.iter().all(|count| *count > CASES / 5),
        "{compared:?}"
    );
}

#[tokio::test]
async fn hyper_and_pingora_read_all_that_we_encode_as_we_meant_it() {
    let (mut rng, mut compared) = (Rng::with_seed(3), 0);
    for _ in 0..CASES {
        let mut messages =
            read::<RequestHead>(&inputs::requests(&mut rng), usize::MAX, usize::MAX).messages;
        // Both refuse some targets and hosts that we pass on, which is no matter of framing.
        messages.retain(|it| it.head.target().is_ascii() && it.head.host() == "a");
        let (bytes, meant) = (write(&messages, 5), seen(&messages));
        assert_eq!(hyper_reads(&bytes).await, meant, "{}", bytes.escape_ascii());
        let first = write(&messages[..messages.len().min(1)], 5);
        assert_eq!(
            pingora_reads(&first).await.as_ref(),
            meant.first(),
            "{}",
            first.escape_ascii()
        );
        compared += meant.len();
    }
    assert!(compared > CASES / 3, "{compared}");
}
