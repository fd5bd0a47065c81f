//! Quotes a user's text, so that YAML, the kubelet and systemd read it back unchanged.

use std::fmt::Write;

/// A YAML scalar that YAML 1.1 and 1.2 both read back as this string.
pub fn yaml(text: &str) -> String {
    const NOT_STRINGS: [&str; 9] = ["y", "n", "yes", "no", "on", "off", "true", "false", "null"];
    let body = text.strip_prefix("--").unwrap_or(text);
    let is_plain = body.starts_with(|first: char| first.is_ascii_alphabetic() || first == '/')
        && body.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_./=".contains(letter))
        && !NOT_STRINGS.iter().any(|word| word.eq_ignore_ascii_case(text));
    if is_plain { text.to_owned() } else { in_double_quotes(text) }
}

/// A container's argument or variable. The kubelet would expand `$(NAME)`, and turns `$$` into `$`.
pub fn for_kubelet(text: &str) -> String {
    yaml(&text.replace('$', "$$"))
}

/// One argument of a unit's command. systemd would expand `%` and `$`.
pub fn for_systemd(text: &str) -> String {
    let is_plain = text.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_./=:,".contains(letter));
    if is_plain { text.to_owned() } else { in_double_quotes(&text.replace('%', "%%").replace('$', "$$")) }
}

/// YAML and systemd share these escapes. The result is ASCII, as both give some other characters a meaning.
fn in_double_quotes(text: &str) -> String {
    let mut quoted = String::from('"');
    for letter in text.chars() {
        let _ = match letter {
            '"' | '\\' => write!(quoted, "\\{letter}"),
            ' '..='~' => write!(quoted, "{letter}"),
            ..='\u{ffff}' => write!(quoted, "\\u{:04x}", u32::from(letter)),
            _ => write!(quoted, "\\U{:08x}", u32::from(letter)),
        };
    }
    quoted + "\""
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn read_back(text: &str) -> serde_json::Value {
        serde_saphyr::from_str(&format!("- {}\n- [{0}]\n", yaml(text))).unwrap()
    }

    #[test]
    fn text_that_looks_like_another_type_stays_text() {
        for text in ["", "No", "null", "~", "010", "1e3", ".inf", "1:30", "2001-01-01", "--", "---", "- a", "a: b #c"] {
            assert_eq!(read_back(text), serde_json::json!([text, [text]]));
        }
    }

    #[test]
    fn nothing_is_left_for_a_kubelet_or_systemd_to_expand() {
        assert_eq!(for_kubelet("--check=exec:echo $(HOME) $$"), r#""--check=exec:echo $$(HOME) $$$$""#);
        assert_eq!(for_systemd("--x=%h ${A} \"b\"\\\n;"), r#""--x=%%h $${A} \"b\"\\\u000a;""#);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_text_reads_back_the_same(text in "(?s).{0,12}|[ -~]{0,6}") {
            prop_assert_eq!(read_back(&text), serde_json::json!([text, [text]]));
        }
    }
}
