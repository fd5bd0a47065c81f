//! vipd, for `compile --debug`. Cargo builds an example with the same libraries as the tests, so this takes only a link.

fn main() -> std::process::ExitCode {
    vipd::main()
}
