//! The command of a check or a hook, and the user that it runs as.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::ConfigError;
use super::keys::SCRIPT_USER;
use super::values::Values;

const MAX_WORDS: usize = 256;

/// A program and its arguments. No shell is involved.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Command {
    pub program: String,
    pub arguments: Vec<String>,
    /// `None` for the daemon's own user.
    pub user: Option<User>,
}

/// Each may be a name or a number. They are looked up when the command runs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    pub name: String,
    /// `None` for the user's primary group.
    pub group: Option<String>,
}

impl fmt::Display for User {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.name)?;
        self.group.iter().try_for_each(|group| write!(out, ":{group}"))
    }
}

pub fn user(text: &str) -> Result<User, String> {
    let is_a_name = |name: &str| {
        (1..=255).contains(&name.len())
            && !name.starts_with('-')
            && name.chars().all(|letter| letter.is_alphanumeric() || "-_.@$\\".contains(letter))
    };
    let (name, group) = text.split_once(':').map_or((text, None), |(name, group)| (name, Some(group)));
    match is_a_name(name) && group.is_none_or(is_a_name) {
        true => Ok(User { name: name.to_owned(), group: group.map(str::to_owned) }),
        false => Err("Write a user, or a user and a group: root, or nagios:adm.".into()),
    }
}

/// Gives `--script-user` to a command that names no user.
pub fn with_default_user(command: Command, values: &Values) -> Result<Command, ConfigError> {
    Ok(Command { user: command.user.or(values.optional(&SCRIPT_USER, user)?), ..command })
}

/// Splits words as a shell would. Nothing else of a shell applies.
pub fn parse(text: &str) -> Result<Command, String> {
    let words = shlex::split(text).ok_or("A quote is not closed.")?;
    if words.len() > MAX_WORDS {
        return Err(format!("It has {} words, and the most is {MAX_WORDS}. Put it in a script.", words.len()));
    }
    if let Some(operator) = shell_operator(text.trim()) {
        return Err(format!(
            "No shell runs the command, so {operator:?} would be part of an argument. Write: sh -c '...'"
        ));
    }
    match words.split_first() {
        Some((program, _)) if program.split_once('=').is_some_and(|(name, _)| !name.contains('/')) => {
            Err("No shell runs the command, so it cannot start with a variable. Put env in front of it.".into())
        }
        Some((program, arguments)) if !program.is_empty() && !text.contains('\0') => {
            Ok(Command { program: program.clone(), arguments: arguments.to_vec(), user: None })
        }
        _ => Err("Name a program, then its arguments.".into()),
    }
}

/// A shell's operator that is outside quotes, and stands alone, ends a word, or redirects as in `>/dev/null` and `2>&1`.
/// Elsewhere in a word it may be part of a pattern or a URL.
fn shell_operator(text: &str) -> Option<&'static str> {
    let (mut bare, mut quote, mut letters) = (String::new(), None, text.chars());
    while let Some(letter) = letters.next() {
        match (quote, letter) {
            (None | Some('"'), '\\') => bare.extend(letters.next().map(|_| '_')),
            (None, '\'' | '"') => quote = Some(letter),
            (None, '#') if bare.ends_with(' ') && !letters.as_str().contains('\n') => break,
            (None, _) => bare.push(letter),
            (Some(open), _) if open == letter => (quote, bare) = (None, bare + "_"),
            (Some(_), _) => {}
        }
    }
    // An indented line continues the command, as it does in YAML.
    let bare = bare.replace("\n ", " ");
    let words = || bare.split_ascii_whitespace();
    let ends_a_word = |operator: &&str| words().any(|word| word.ends_with(operator));
    let redirects = |word: &str| {
        let target = word.trim_start_matches(['1', '2', '&']).strip_prefix('>');
        target.is_some_and(|target| target.starts_with(['/', '&', '>']))
    };
    let operator = ["&&", "||", ";", "|", ">", "<", "`", "&"].into_iter().find(ends_a_word);
    operator.or(words().any(redirects).then_some(">")).or(bare.contains('\n').then_some("\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_only_a_shell_understands_is_refused_unless_it_is_quoted() {
        let redirections = ["a >/dev/null", "a 2>&1", "a &>/dev/null", "a >>log"];
        for text in ["a; b", "a;", "a | b", "a && b", "a 2> out", "a > out", "a &", "a `b`", "a\nb", "A=1 b"]
            .into_iter()
            .chain(redirections)
        {
            assert!(parse(text).unwrap_err().contains("No shell runs the command"), "{text}");
        }
        for (text, last) in [
            ("sh -c 'a; b | c'", "a; b | c"),
            ("pgrep \"a|\\\"b;\"", "a|\"b;"),
            ("pgrep a|b", "a|b"),
            ("curl -H Cookie:a=1;b=2", "Cookie:a=1;b=2"),
            ("check_lag --expect <10", "<10"),
            ("check_lag --expect >10", ">10"),
            ("find -exec a \\;", ";"),
            ("curl http://localhost/?a=1&b=2", "http://localhost/?a=1&b=2"),
            ("a \\\n b\n", "b"),
            ("a b # c; d", "b"),
            ("curl -f\n  --max-time 1\n  http://localhost/\n", "http://localhost/"),
        ] {
            assert_eq!(parse(text).unwrap().arguments.last().unwrap(), last);
        }
    }
}
