//! Reads the files that settings name. Each error is a sentence that gives the cause.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::Path;

use super::Secret;

const MAX_BYTES: u64 = 1 << 20;
const MAX_PASSWORD_BYTES: usize = 4096;
const MIN_KEY_BYTES: usize = 32;

fn bytes(path: &Path) -> Result<Vec<u8>, String> {
    bytes_of(path, File::open(path))
}

fn bytes_of(path: &Path, opened: io::Result<File>) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    let shown = path.display();
    match opened.and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes)) {
        Ok(length) if length as u64 > MAX_BYTES => Err(format!("{shown} is larger than 1 MiB. Is it the right file?")),
        Ok(_) => Ok(bytes),
        Err(error) => Err(match error.kind() {
            ErrorKind::NotFound => format!("{shown} does not exist. Check the path."),
            ErrorKind::IsADirectory => format!("{shown} is a directory. Name a file."),
            ErrorKind::PermissionDenied => {
                format!("User {} may not read {shown}. Check its owner and mode.", rustix::process::geteuid().as_raw())
            }
            _ => format!("{shown}: {error}."),
        }),
    }
}

/// Decodes UTF-8, or UTF-16 with a byte order mark. Every line of the result ends in `\n` alone.
pub(super) fn decode(bytes: &[u8]) -> Option<String> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    (!is_malformed).then(|| text.replace("\r\n", "\n").replace('\r', "\n"))
}

pub fn text(path: &Path) -> Result<String, String> {
    text_of(path, File::open(path))
}

/// The same for a caller that has opened the file itself.
pub fn text_of(path: &Path, opened: io::Result<File>) -> Result<String, String> {
    decode(&bytes_of(path, opened)?).ok_or_else(|| format!("{} is not UTF-8 text. Save it as UTF-8.", path.display()))
}

/// Checks that a file which another module will open can be read.
pub fn readable(path: &Path) -> Result<(), String> {
    bytes(path).map(drop)
}

/// A key that is text is the same key whatever line ends and outer spaces an editor gave it.
/// Any other is taken byte for byte, since a random key may well end in the byte of a newline.
pub fn key(path: &Path) -> Result<Secret, String> {
    let bytes = bytes(path)?;
    let is_plain = |text: &String| text.bytes().all(|byte| byte.is_ascii_graphic() || byte.is_ascii_whitespace());
    let key = decode(&bytes).filter(is_plain).map_or(bytes, |text| text.trim().into());
    if key.len() < MIN_KEY_BYTES {
        return Err(format!(
            "The key has {} bytes, and needs {MIN_KEY_BYTES} or more. Make one, and copy it to every node: \
             head -c 32 /dev/urandom | base64 > FILE",
            key.len()
        ));
    }
    Ok(Secret::new(key))
}

pub fn password(path: &Path) -> Result<Secret, String> {
    match text(path)?.trim_end_matches('\n') {
        "" => Err(format!("{} is empty. Put the password in it.", path.display())),
        password if password.len() > MAX_PASSWORD_BYTES => {
            Err(format!("{} has more than {MAX_PASSWORD_BYTES} bytes. Is it the right file?", path.display()))
        }
        password => Ok(Secret::new(password)),
    }
}
