//! The guides' files and commands, run as they are printed.

mod keepalived;
mod metallb_on_kubernetes;
mod standalone;

/// A file as a guide prints it, without the comment that names it.
fn without_title(file: &str) -> &str {
    file.split_once('\n').unwrap().1
}
