//! Parses one of Fabio's route commands.
//!
//! The `commands` module calls this for each line. No error message quotes the line, which may hold
//! a password.

use http::Uri;

use super::options::{Options, fraction, mentions_guard};
use super::source::Source;
use crate::Address;
use crate::tags::MAX_TAG_LEN;
use crate::text::split_list;

const ADD_USAGE: &str =
    r#"write route add SERVICE SOURCE URL [weight W] [tags "a,b"] [opts "k=v k=v"]"#;
const DEL_USAGE: &str =
    r#"write route del SERVICE [SOURCE [URL]], or route del [SERVICE] tags "a,b""#;
const WEIGHT_USAGE: &str = r#"write route weight SERVICE SOURCE weight W [tags "a,b"]; with tags, SERVICE may be left out"#;

/// One parsed command.
pub(super) enum Line {
    Add(AddCommand),
    Delete(Selection),
    /// `route weight`, with the fixed fraction to set. `None` removes a fixed weight.
    Weigh(Selection, Option<f64>),
}

/// The arguments of `route add`.
pub(super) struct AddCommand {
    pub service: String,
    pub source: Source,
    /// The destination. `None` for a redirect or a refused route, which forward nothing.
    pub address: Option<Address>,
    pub tags: Vec<String>,
    pub options: Options,
}

/// The targets that `route del` or `route weight` applies to. An omitted field matches all.
#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct Selection {
    pub service: Option<String>,
    pub group: Option<String>,
    pub url: Option<String>,
    pub tags: Vec<String>,
}

/// A command's arguments: first the positional ones, then its clauses.
#[derive(Default)]
struct Arguments<'a> {
    leading: Vec<&'a str>,
    weight: Option<&'a str>,
    tags: Option<&'a str>,
    opts: Option<&'a str>,
}

impl Line {
    /// Parses a command. A bad line that seems to add a guarded route becomes a shut route.
    pub fn parse(text: &str) -> Result<Self, String> {
        Self::parse_strictly(text).or_else(|cause| {
            let shut = AddCommand::shut(text, &cause);
            shut.map(Self::Add).ok_or(cause)
        })
    }

    fn parse_strictly(text: &str) -> Result<Self, String> {
        if text.len() > MAX_TAG_LEN {
            return Err(format!("a line may be at most {MAX_TAG_LEN} bytes long"));
        }
        let words = split(text)?;
        let (verb, rest) = match words.as_slice() {
            [route, verb, rest @ ..] if route.eq_ignore_ascii_case("route") => (*verb, rest),
            _ => ("", &[][..]),
        };
        // A service may be called `weight` or `tags`, so a clause cannot begin just anywhere.
        match verb.to_ascii_lowercase().as_str() {
            "add" => AddCommand::parse(&Arguments::new(rest, 3).ok_or(ADD_USAGE)?).map(Self::Add),
            "del" => Arguments::new(rest, 0)
                .and_then(|words| words.delete_selection())
                .map(Self::Delete)
                .ok_or(DEL_USAGE.into()),
            "weight" => {
                let words = Arguments::new(rest, 1).ok_or(WEIGHT_USAGE)?;
                let (selection, weight) = words
                    .weight_selection()
                    .zip(words.weight)
                    .ok_or(WEIGHT_USAGE)?;
                Ok(Self::Weigh(selection, fraction(weight)?))
            }
            _ => Err("a command begins with route add, route del or route weight".into()),
        }
    }
}

/// Splits on white space. Text in double quotes is one word.
fn split(text: &str) -> Result<Vec<&str>, String> {
    if !text.matches('"').count().is_multiple_of(2) {
        return Err("a double quote is not closed".into());
    }
    let mut words = Vec::new();
    for (place, piece) in text.split('"').enumerate() {
        match place % 2 {
            0 => words.extend(piece.split_whitespace()),
            _ => words.push(piece),
        }
    }
    Ok(words)
}

impl<'a> Arguments<'a> {
    /// Sorts `words` into positional arguments and clauses. The first `fixed` words are always
    /// positional, and with `fixed` at 0 the only clause is `tags`. Returns `None` if a clause is
    /// repeated, or a positional argument follows one.
    fn new(words: &[&'a str], fixed: usize) -> Option<Self> {
        let mut read = Self::default();
        let mut words = words.iter().copied().peekable();
        let mut in_clauses = false;
        while let Some(word) = words.next() {
            let may_begin = read.leading.len() >= fixed && words.peek().is_some();
            let clause = match word.to_ascii_lowercase().as_str() {
                "weight" if may_begin && fixed > 0 => &mut read.weight,
                "tags" if may_begin => &mut read.tags,
                "opts" if may_begin && fixed > 0 => &mut read.opts,
                _ if in_clauses => return None,
                _ => {
                    read.leading.push(word);
                    continue;
                }
            };
            in_clauses = true;
            if clause.replace(words.next()?).is_some() {
                return None;
            }
        }
        Some(read)
    }

    fn tags(&self) -> Vec<String> {
        split_list(self.tags.unwrap_or_default())
            .map(String::from)
            .collect()
    }

    fn selection(&self, service: Option<&str>, source: Option<&str>) -> Selection {
        Selection {
            service: service.map(str::to_lowercase),
            group: source.map(|source| Source::parse(source).group()),
            url: None,
            tags: self.tags(),
        }
    }

    /// Reads the arguments as those of `route del`.
    fn delete_selection(&self) -> Option<Selection> {
        let word = |place: usize| self.leading.get(place).copied();
        let well_formed = match self.tags {
            // An empty list would select every route.
            Some(_) => self.leading.len() <= 1 && !self.tags().is_empty(),
            None => (1..=3).contains(&self.leading.len()),
        };
        well_formed.then(|| Selection {
            url: word(2).map(String::from),
            ..self.selection(word(0), word(1))
        })
    }

    /// Reads the arguments as those of `route weight`.
    fn weight_selection(&self) -> Option<Selection> {
        match self.leading[..] {
            _ if self.opts.is_some() => None,
            [service, source] => Some(self.selection(Some(service), Some(source))),
            [source] if !self.tags().is_empty() => Some(self.selection(None, Some(source))),
            _ => None,
        }
    }
}

impl AddCommand {
    fn parse(words: &Arguments<'_>) -> Result<Self, String> {
        let [service, source, url] = words.leading[..] else {
            return Err(ADD_USAGE.into());
        };
        let mut options = Options::parse(words.opts.unwrap_or_default());
        if let Some(weight) = words.weight {
            options.set("weight", weight);
        }
        let address = match options.get("redirect") {
            Some(code) if code.contains(',') || url.contains(',') => {
                return Err(r#"write a redirect as URL opts "redirect=301", with no comma"#.into());
            }
            Some(code) => {
                options.set("redirect", &format!("{code},{url}"));
                None
            }
            None => {
                let (scheme, address) = destination(url).ok_or(
                    "the URL is not SCHEME://HOST:PORT with http, https, tcp, grpc or grpcs",
                )?;
                if url.contains(['?', '@']) {
                    let text = "a query or a user in the URL has no effect";
                    options.unsupported.push(text.into());
                }
                if scheme != "http" || options.get("proto").is_none() {
                    options.set("proto", &scheme);
                }
                Some(address)
            }
        };
        Ok(Self {
            service: service_name(service).ok_or(ADD_USAGE)?,
            source: Source::parse(source),
            address: if options.error.is_none() {
                address
            } else {
                None
            },
            tags: words.tags(),
            options,
        })
    }

    /// Builds a shut route for a line that cannot be parsed, if the line seems to add a route with
    /// a guard.
    fn shut(text: &str, cause: &str) -> Option<Self> {
        if !mentions_guard(text) {
            return None;
        }
        let words: Vec<_> = text
            .split_whitespace()
            .map(|word| word.trim_matches('"'))
            .skip_while(|word| !word.eq_ignore_ascii_case("add"))
            .collect();
        let is_source = |word: &&&str| word.contains(['/', ':']) && !word.contains("://");
        // With its service left out, the source comes first.
        let source = words.get(1).filter(is_source).or(words.get(2))?;
        let mut options = Options::default();
        options.guarded = true;
        options.error = Some(cause.to_owned());
        for scheme in ["tcp", "grpc"] {
            let mut urls = words.iter().filter(|word| word.contains("://"));
            if urls.any(|url| url.starts_with(scheme)) {
                options.set("proto", scheme);
            }
        }
        Some(Self {
            service: service_name(words[1]).unwrap_or("fabio".into()),
            source: Source::parse(source),
            address: None,
            tags: Vec::new(),
            options,
        })
    }
}

fn service_name(word: &str) -> Option<String> {
    let is_plain = |c: char| c.is_ascii_graphic() && c != '/';
    (!word.is_empty() && word.chars().all(is_plain)).then(|| word.to_lowercase())
}

/// Parses a destination URL into its scheme, in lower case, and its address.
pub(super) fn destination(url: &str) -> Option<(String, Address)> {
    let url: Uri = url.parse().ok()?;
    let scheme = url.scheme_str()?.to_ascii_lowercase();
    let usual_port = match scheme.as_str() {
        "http" => Some(80),
        "https" => Some(443),
        "tcp" | "grpc" | "grpcs" => None,
        _ => return None,
    };
    let authority = url.authority()?.as_str().rsplit('@').next()?;
    let address = if authority == url.host()? {
        format!("{authority}:{}", usual_port?).parse()
    } else {
        authority.parse()
    };
    Some((scheme, address.ok()?))
}
