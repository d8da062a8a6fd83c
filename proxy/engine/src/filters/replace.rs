//! Regular expression replacement with a limit on the size of the result.
//!
//! Without the limit, a chain of such edits could double a path at each step.

use tagway_config::Pattern;

use crate::reply::ProxyError;

const MAX_EDITED_LEN: usize = 64 << 10;

pub(super) fn replace_all(from: &Pattern, text: &str, to: &str) -> Result<String, ProxyError> {
    let references = to.matches('$').count();
    let (mut replaced, mut copied) = (String::new(), 0);
    for groups in from.0.captures_iter(text) {
        let whole = groups.get_match();
        // No group is longer than the whole match, so this bounds what `expand` allocates.
        if references * whole.len() > 16 * MAX_EDITED_LEN {
            return Err(ProxyError::EDIT_TOO_LONG);
        }
        replaced.push_str(&text[copied..whole.start()]);
        groups.expand(to, &mut replaced);
        copied = whole.end();
        if replaced.len() + text.len() - copied > MAX_EDITED_LEN {
            return Err(ProxyError::EDIT_TOO_LONG);
        }
    }
    Ok(replaced + &text[copied..])
}
