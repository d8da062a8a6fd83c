//! The settings of the `encoded_characters` filter.

use schemars::JsonSchema;
use serde::Deserialize;

use super::FilterDefinition;
use super::tables::FilterTable;

/// The characters whose escapes servers read in different ways, each with Traefik's name for it.
pub(crate) const AMBIGUOUS: [(char, &str); 7] = [
    ('/', "slash"),
    ('\\', "backslash"),
    ('\0', "nullcharacter"),
    (';', "semicolon"),
    ('%', "percent"),
    ('?', "questionmark"),
    ('#', "hash"),
];

/// Refuses a path with an escaped slash, backslash, null, semicolon, percent sign, question mark or hash.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct EncodedCharactersFilter {
    /// The characters whose escapes are allowed after all, such as `["/"]`.
    #[serde(default)]
    pub allow: Vec<char>,
}

impl EncodedCharactersFilter {
    /// The escapes that a path may not have, in upper case.
    pub fn refused_escapes(&self) -> Vec<String> {
        let characters = AMBIGUOUS.iter().map(|(character, _)| *character);
        let refused = characters.filter(|it| !self.allow.contains(it));
        refused.map(|it| format!("%{:02X}", it as u32)).collect()
    }
}

impl FilterTable for EncodedCharactersFilter {
    fn compile(self) -> Result<FilterDefinition, String> {
        Ok(FilterDefinition::EncodedCharacters(self))
    }
}
