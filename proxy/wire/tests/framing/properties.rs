//! The properties that must hold for any input. The seeded tests and the fuzz targets share them.

use bytes::BytesMut;
use http::{Method, Version};
use tagway_wire::h1::{self, BodyDecoder, BodyEncoder, Framing, HeadParser};
use tagway_wire::{Error, Frame, Headers, RequestHead, ResponseHead, name};

/// The limit on a head is small, so that generated inputs reach it.
const MAX_HEAD: usize = 600;

#[derive(Debug, Clone, PartialEq)]
pub struct Message<H> {
    pub head: H,
    pub framing: Framing,
    pub body: Vec<u8>,
    pub trailers: Option<Box<Headers>>,
}

/// All that one connection carried.
#[derive(Debug, PartialEq)]
pub struct Transcript<H> {
    pub messages: Vec<Message<H>>,
    /// Why the rest was refused.
    pub error: Option<Error>,
}

pub trait Head: Sized + Clone + PartialEq + std::fmt::Debug {
    fn parse(
        parser: &mut HeadParser,
        input: &mut BytesMut,
        max_size: usize,
    ) -> Result<Option<Self>, Error>;
    fn framing(&self) -> Result<Framing, Error>;
    fn encode(&self, framing: Framing, out: &mut BytesMut) -> BodyEncoder;
    /// Erases what the encoder chooses for itself.
    fn erase_framing(&mut self);
}

fn erase_framing_headers(headers: &mut Headers) {
    headers.remove(name::CONTENT_LENGTH);
    headers.remove(name::TRANSFER_ENCODING);
}

impl Head for RequestHead {
    fn parse(
        parser: &mut HeadParser,
        input: &mut BytesMut,
        max_size: usize,
    ) -> Result<Option<Self>, Error> {
        parser.request(input, max_size)
    }

    fn framing(&self) -> Result<Framing, Error> {
        Framing::of_request(self)
    }

    fn encode(&self, framing: Framing, out: &mut BytesMut) -> BodyEncoder {
        h1::encode_request(self, framing, out)
    }

    fn erase_framing(&mut self) {
        self.version = Version::HTTP_11;
        erase_framing_headers(&mut self.headers);
    }
}

impl Head for ResponseHead {
    fn parse(
        parser: &mut HeadParser,
        input: &mut BytesMut,
        max_size: usize,
    ) -> Result<Option<Self>, Error> {
        parser.response(input, max_size)
    }

    fn framing(&self) -> Result<Framing, Error> {
        Framing::of_response(self, &Method::GET)
    }

    fn encode(&self, framing: Framing, out: &mut BytesMut) -> BodyEncoder {
        h1::encode_response(self, &Method::GET, framing, out)
    }

    fn erase_framing(&mut self) {
        self.version = Version::HTTP_11;
        erase_framing_headers(&mut self.headers);
    }
}

/// Reads messages from `bytes`, which come `piece_size` at a time and then end.
pub fn read<H: Head>(bytes: &[u8], piece_size: usize, max_head: usize) -> Transcript<H> {
    let (mut pieces, mut input) = (bytes.chunks(piece_size), BytesMut::new());
    let mut fill = |input: &mut BytesMut| {
        pieces
            .next()
            .map(|piece| input.extend_from_slice(piece))
            .is_some()
    };
    let (mut messages, mut parser) = (Vec::new(), HeadParser::default());
    let mut read_all = || loop {
        let Some(head) = H::parse(&mut parser, &mut input, max_head)? else {
            if fill(&mut input) {
                continue;
            }
            return if input.is_empty() {
                Ok(())
            } else {
                Err(Error::Truncated)
            };
        };
        let (framing, mut body) = (head.framing()?, Vec::new());
        let mut decoder = BodyDecoder::new(framing);
        let trailers = loop {
            let frame = match decoder.decode(&mut input)? {
                Some(frame) => frame,
                None if fill(&mut input) => continue,
                None => decoder.at_end_of_input()?,
            };
            match frame {
                Frame::Data(data) => body.extend_from_slice(&data),
                Frame::End { trailers } => break trailers,
            }
        };
        messages.push(Message {
            head,
            framing,
            body,
            trailers,
        });
    };
    let error = read_all().err();
    Transcript { messages, error }
}

pub fn write<H: Head>(messages: &[Message<H>], piece_size: usize) -> BytesMut {
    let mut out = BytesMut::new();
    for message in messages {
        let mut encoder = message.head.encode(message.framing, &mut out);
        for piece in message.body.chunks(piece_size) {
            encoder.begin_data(piece.len(), &mut out).unwrap();
            out.extend_from_slice(piece);
            encoder.end_data(&mut out);
        }
        encoder
            .end_body(message.trailers.as_deref(), &mut out)
            .unwrap();
    }
    out
}

/// Panics unless `bytes` parse alike however they are split, and what is parsed survives encoding.
pub fn check<H: Head>(bytes: &[u8], piece_size: usize) -> Transcript<H> {
    let whole = read::<H>(bytes, usize::MAX, MAX_HEAD);
    assert_eq!(
        read(bytes, piece_size, MAX_HEAD),
        whole,
        "split into pieces of {piece_size}"
    );

    let again = read::<H>(&write(&whole.messages, piece_size), usize::MAX, usize::MAX);
    assert_eq!(again.error, None);
    assert_eq!(essence(again.messages), essence(whole.messages.clone()));
    whole
}

/// The messages without their framing headers and version, which encoding may change.
fn essence<H: Head>(mut messages: Vec<Message<H>>) -> Vec<Message<H>> {
    for message in &mut messages {
        message.head.erase_framing();
        erase_framing_headers(message.trailers.get_or_insert_default());
    }
    messages
}
