//! Splits text into words as keepalived does.

use std::iter::Peekable;
use std::str::Chars;

#[derive(Clone, Debug)]
pub struct Word {
    pub text: String,
    /// A brace in quotes is plain text.
    pub is_quoted: bool,
}

/// A line without its comment, which starts at a `#` or `!` outside double quotes.
pub fn without_comment(line: &str) -> String {
    let (mut kept, mut is_quoted, mut letters) = (String::new(), false, line.chars());
    while let Some(letter) = letters.next() {
        match letter {
            '#' | '!' if !is_quoted => break,
            '\\' => match letters.next() {
                Some(escaped @ ('#' | '!')) if !is_quoted => kept.push(escaped),
                escaped => kept.extend([letter].into_iter().chain(escaped)),
            },
            _ => {
                is_quoted ^= letter == '"';
                kept.push(letter);
            }
        }
    }
    kept.trim().to_owned()
}

/// The words of a line, with their backslashes. `None` if a quote is not closed.
pub fn of_line(line: &str) -> Option<Vec<Word>> {
    split(line, |letters, word| word.extend(['\\'].into_iter().chain(letters.next())))
}

/// The program and the arguments in the one word that names a script. No shell is involved.
pub fn of_command(command: &str) -> Option<Vec<String>> {
    let words = split(command, |letters, word| word.extend(unescape(letters)))?;
    Some(words.into_iter().map(|word| word.text).collect())
}

fn split(text: &str, after_backslash: impl Fn(&mut Peekable<Chars>, &mut String)) -> Option<Vec<Word>> {
    let (mut words, mut word, mut quote, mut letters) = (Vec::new(), None, None, text.chars().peekable());
    while let Some(letter) = letters.next() {
        if letter.is_whitespace() && quote.is_none() {
            words.extend(word.take());
            continue;
        }
        let word = word.get_or_insert(Word { text: String::new(), is_quoted: false });
        match letter {
            '\\' => after_backslash(&mut letters, &mut word.text),
            '"' | '\'' if quote.is_none() => (quote, word.is_quoted) = (Some(letter), true),
            _ if quote == Some(letter) => quote = None,
            _ => word.text.push(letter),
        }
    }
    words.extend(word);
    quote.is_none().then_some(words)
}

fn unescape(letters: &mut Peekable<Chars>) -> Option<char> {
    let first = letters.next()?;
    let mut two_digits = |radix: u32, start: u32| {
        let digits = std::iter::from_fn(|| letters.next_if(|letter| letter.is_digit(radix))?.to_digit(radix));
        char::from_u32(digits.take(2).fold(start, |sum, digit| sum * radix + digit))
    };
    Some(match first {
        'x' => two_digits(16, 0).filter(|letter| *letter != '\0').unwrap_or('x'),
        '0'..='7' => two_digits(8, first.to_digit(8)?)?,
        'c' => char::from(letters.next()? as u8 & 0x1f),
        'a' => '\x07',
        'b' => '\x08',
        'E' => '\x1b',
        'f' => '\x0c',
        'n' => '\n',
        'r' => '\r',
        't' => '\t',
        'v' => '\x0b',
        other => other,
    })
}
