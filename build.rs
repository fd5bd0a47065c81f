//! Gives the linker the options that make an optimised daemon use less memory.
//!
//! Linkers and C libraries differ in what they support, so each option is first tried on an empty program.

use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, fs};

fn main() {
    println!("cargo::rerun-if-changed=layout.ld");
    if variable("PROFILE") != "release" {
        return;
    }
    let mut options = vec![
        format!("-T{}/layout.ld", variable("CARGO_MANIFEST_DIR")),
        // Identical functions are kept once.
        "-Wl,--icf=all".into(),
    ];
    // Packed relocations are much smaller. Only running a program shows whether its C library can read them.
    if is_native() {
        options.push("-Wl,-z,pack-relative-relocs".into());
    }
    for option in options.iter().filter(|option| works(option)) {
        println!("cargo::rustc-link-arg-bins={option}");
    }
}

fn works(option: &str) -> bool {
    let program = Path::new(&variable("OUT_DIR")).join("empty");
    let source = program.with_extension("rs");
    fs::write(&source, "fn main() {}").expect("Cargo's OUT_DIR is writable");

    let mut rustc = Command::new(variable("RUSTC"));
    rustc.arg(&source).arg("-o").arg(&program).args(["--target", &variable("TARGET")]);
    rustc.args(variable("CARGO_ENCODED_RUSTFLAGS").split('\x1f').filter(|flag| !flag.is_empty()));
    rustc.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    rustc.arg(format!("-Clink-arg={option}"));
    succeeds(&mut rustc) && (!is_native() || succeeds(&mut Command::new(program)))
}

fn succeeds(command: &mut Command) -> bool {
    command.stderr(Stdio::null()).status().is_ok_and(|status| status.success())
}

fn is_native() -> bool {
    variable("HOST") == variable("TARGET")
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_default()
}
