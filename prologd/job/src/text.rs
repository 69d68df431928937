//! Keeps text from elsewhere harmless in logs and on terminals.

/// Whether a character can move a terminal's cursor, or turn the text around.
fn is_control(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// The same JSON, with those characters escaped. Only newlines between its values are kept.
pub fn printable_json(json: &str) -> String {
    let mut text = String::with_capacity(json.len());
    for c in json.chars() {
        match c {
            // Inside a string, valid JSON has these escaped already.
            '\n' => text.push(c),
            '\t' | '\r' => text.push(' '),
            _ if is_control(c) => text += &format!("\\u{:04x}", u32::from(c)),
            _ => text.push(c),
        }
    }
    text
}

/// `text` on one line, with control characters and direction overrides spelled out.
pub fn printable(text: &str) -> String {
    let mut line = String::with_capacity(text.len());
    for c in text.chars() {
        if is_control(c) {
            line.extend(c.escape_default());
        } else {
            line.push(c);
        }
    }
    line
}

/// The one form in which a user hears from a node.
pub fn message(node: &str, text: &str) -> String {
    printable(&format!("gpu-mode: {node}: {text}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn controls_are_spelled_out_and_letters_kept() {
        assert_eq!(printable("é\n\x1b[2J\u{202e}"), r"é\n\u{1b}[2J\u{202e}");
    }
}
