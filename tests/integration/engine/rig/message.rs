//! The parts of a message, whichever HTTP version carries it.

/// A message's head. Tests write it as text with no version: `"POST /path\nname: value"` or
/// `"200\nname: value"`.
#[derive(Debug, Clone, Default)]
pub struct Head {
    /// The method and target, or the status.
    pub start: String,
    pub fields: Vec<(String, String)>,
}

#[derive(Debug)]
pub struct Body {
    pub bytes: Vec<u8>,
    pub trailers: Head,
    /// False if the receiver can tell that the body was cut short.
    pub is_whole: bool,
}

/// The connection or stream ended within a body.
#[derive(Debug)]
pub struct Cut;

impl Head {
    pub fn parse(text: &str) -> Self {
        let mut lines = text.lines();
        let start = lines.next().unwrap_or_default().to_owned();
        let field = |line: &str| {
            let (name, value) = line.split_once(':')?;
            Some((name.to_lowercase(), value.trim().to_owned()))
        };
        let fields = lines.filter_map(field).collect();
        Self { start, fields }
    }

    pub fn is_reply(&self) -> bool {
        self.start.starts_with(|first: char| first.is_ascii_digit())
    }

    pub fn is_interim(&self) -> bool {
        self.start.starts_with('1')
    }

    pub fn status(&self) -> u16 {
        self.start[..3].parse().unwrap()
    }

    /// The first value of the field `name`, which is in lower case.
    pub fn get(&self, name: &str) -> Option<&str> {
        let found = self.fields.iter().find(|(known, _)| known == name);
        found.map(|(_, value)| value.as_str())
    }

    /// Whether `item` is in the comma-separated values of the field `name`.
    pub fn lists(&self, name: &str, item: &str) -> bool {
        self.fields
            .iter()
            .filter(|(known, _)| known == name)
            .flat_map(|(_, value)| value.split(','))
            .any(|listed| listed.trim().eq_ignore_ascii_case(item))
    }

    /// Asserts that this is a reply of tagway's own.
    #[track_caller]
    pub fn assert_own(&self, status: u16) {
        assert_eq!(self.status(), status, "{self:?}");
        let signature = self.get("proxy-status").unwrap_or_default();
        assert!(signature.starts_with("tagway"), "no Proxy-Status: {self:?}");
    }
}

impl Body {
    /// Returns the body as text, and asserts that it is whole.
    #[track_caller]
    pub fn text(&self) -> &str {
        assert!(self.is_whole, "cut after {} bytes", self.bytes.len());
        std::str::from_utf8(&self.bytes).unwrap()
    }
}
