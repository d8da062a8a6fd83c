//! Parses Fabio's lists of records, such as `:80, :443;cs=site;tlsciphers="a,b"`.
//!
//! Commas separate records, and semicolons their options. A record's first option may lack its
//! name.

use std::collections::BTreeMap;

use super::keys::Property;

/// One listener, certificate source or auth scheme. The options are by name in lower case, and the
/// one without a name is under the empty name.
pub(super) struct Record {
    list: Property,
    options: BTreeMap<String, String>,
}

impl Record {
    pub fn all_in(list: &Property) -> Result<Vec<Self>, String> {
        let parts = |text, separator| {
            split_outside_quotes(text, separator).ok_or_else(|| list.error("a quote is not closed"))
        };
        let mut records = Vec::new();
        for text in parts(&list.value, ',')? {
            let mut options = BTreeMap::new();
            for (index, option) in parts(text, ';')?.into_iter().enumerate() {
                let bare = if index == 0 {
                    ("", option)
                } else {
                    (option, "")
                };
                let (name, value) = option.split_once('=').unwrap_or(bare);
                options.insert(name.trim().to_lowercase(), unquote(value.trim()).to_owned());
            }
            // A copy of the whole list in each record would grow with the square of its length.
            let list = Property {
                file: list.file.clone(),
                line: list.line,
                key: list.key.clone(),
                value: String::new(),
            };
            records.push(Self { list, options });
        }
        Ok(records)
    }

    /// Takes an option that has a value.
    pub fn take(&mut self, name: &str) -> Option<Property> {
        let value = self.options.remove(name).filter(|it| !it.is_empty())?;
        Some(self.option(name, value))
    }

    pub fn require(&mut self, name: &str) -> Result<Property, String> {
        let taken = self.take(name);
        taken.ok_or_else(|| self.list.error(format!("an entry lacks {name}=")))
    }

    /// Whether the record has this option, with no value.
    pub fn is_blank(&self, name: &str) -> bool {
        self.options.get(name).is_some_and(String::is_empty)
    }

    /// The options that were not taken, each with its name. Their values may be secrets, and are
    /// left out.
    pub fn leftovers(&self) -> Vec<(&str, Property)> {
        let names = self.options.keys();
        names
            .map(|name| (name.as_str(), self.option(name, String::new())))
            .collect()
    }

    fn option(&self, name: &str, value: String) -> Property {
        Property {
            key: format!("{} {name}", self.list.key).trim_end().to_owned(),
            value,
            ..self.list.clone()
        }
    }
}

/// Returns the parts that are not blank, or `None` if a quote is not closed.
fn split_outside_quotes(text: &str, separator: char) -> Option<Vec<&str>> {
    let mut quote = None;
    let parts = text.split(|c: char| {
        match quote {
            Some(open) if open == c => quote = None,
            None if c == '"' || c == '\'' => quote = Some(c),
            _ => {}
        }
        quote.is_none() && c == separator
    });
    let parts = parts.map(str::trim).filter(|it| !it.is_empty()).collect();
    quote.is_none().then_some(parts)
}

fn unquote(text: &str) -> &str {
    let inside = |quote: char| text.strip_prefix(quote)?.strip_suffix(quote);
    inside('"').or_else(|| inside('\'')).unwrap_or(text)
}
