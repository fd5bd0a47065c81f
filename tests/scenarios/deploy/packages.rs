//! The image, the Debian package and the release workflow.

use std::fs;
use std::net::{IpAddr, UdpSocket};
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use super::{build_image, read_source, run, source_path, static_vipd};
use crate::lab::*;

const MAX_IMAGE_BYTES: usize = 16_000_000;

#[track_caller]
pub(super) fn shell(directory: &Path, script: &str) -> String {
    run(Command::new("sh").current_dir(directory).env("LC_ALL", "C").args(["-ec", script])).expect_success()
}

/// Builds the image in this directory, unpacks its files into `root`, and returns its configuration.
pub(super) fn unpack_image(directory: &Path) -> Value {
    build_image("localhost/vipd:test", 0, &directory.join("image.tar"));
    shell(directory, "tar -xf image.tar && mkdir root");
    let json = |path: &str| -> Value { serde_json::from_slice(&fs::read(directory.join(path)).unwrap()).unwrap() };
    let blob = |descriptor: &Value| format!("blobs/{}", descriptor["digest"].as_str().unwrap().replace(':', "/"));
    let manifest = json(&blob(&json("index.json")["manifests"][0]));
    shell(directory, &format!("gzip -dc {} >layer.tar && tar -xf layer.tar -C root", blob(&manifest["layers"][0])));
    json(&blob(&manifest["config"]))["config"].take()
}

#[test]
#[ignore = "needs the static binary: tests/run runs it last"]
fn the_image_is_reproducible_and_agrees_with_the_containerfile() {
    let directory = tempfile::tempdir().unwrap();
    let config = unpack_image(directory.path());
    shell(
        directory.path(),
        "root/kube-vip --version && grep -q 'BEGIN CERTIFICATE' root/etc/ssl/certs/ca-certificates.crt",
    );
    shell(directory.path(), "root/vipd run --dry-run --vip 192.0.2.100 --etcd 192.0.2.1");

    build_image("localhost/vipd:test", 0, &directory.path().join("again.tar"));
    shell(directory.path(), "cmp image.tar again.tar");
    let containerfile = read_source("deploy/image/Containerfile");
    assert!(containerfile.contains(&format!("\nENTRYPOINT {}\n", config["Entrypoint"])));
    assert!(containerfile.contains(&format!("\nENV {}\n", config["Env"][0].as_str().unwrap())));
}

#[test]
#[ignore = "needs the static binary: tests/run runs it last"]
fn the_static_binary_looks_up_names_with_only_the_images_files() {
    static_vipd();
    let lab = Lab::with_nodes(["a"]).build();
    let (node, server) = (lab.node("a"), lab.router());
    unpack_image(&lab.path(""));
    // A container runtime adds these two.
    lab.write("root/etc/hosts", format!("{} in-hosts\n", server.address()));
    lab.write("root/etc/resolv.conf", format!("nameserver {}\n", server.address()));
    let _service = server.serve_on("0.0.0.0:80");
    let dns = server.enter(|| UdpSocket::bind("0.0.0.0:53")).unwrap();
    dns.set_nonblocking(true).unwrap();

    for name in ["in-hosts", "in-dns.test"] {
        let check = format!("--check=tcp://{name}:80");
        node.start_daemon(node.command("chroot").args(["root", "/vipd", "run", "--vip=192.0.2.100", &check]));
        wait_until(&format!("the check of {name} passes"), || {
            answer_queries(&dns, b"\x06in-dns\x04test\0", server.address());
            node.status()["groups"][0]["nodes"][0]["ready"] == "yes"
        });
        node.terminate();
    }
}

/// Answers each waiting DNS query: with the address if it asks for this name's A record, else with no record.
fn answer_queries(socket: &UdpSocket, name: &[u8], address: IpAddr) {
    let IpAddr::V4(address) = address else { unreachable!() };
    let mut query = [0; 512];
    while let Ok((length, requester)) = socket.recv_from(&mut query) {
        let mut reply = query[..length].to_vec();
        reply[2..4].copy_from_slice(&[0x81, 0x80]);
        if reply[12..] == [name, &[0, 1, 0, 1]].concat() {
            reply[7] = 1;
            reply.extend([0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 60, 0, 4].into_iter().chain(address.octets()));
        }
        socket.send_to(&reply, requester).unwrap();
    }
}

#[test]
#[ignore = "needs the static binary: tests/run runs it last"]
fn an_image_above_the_size_limit_is_not_built() {
    let directory = tempfile::tempdir().unwrap();
    let (binary, archive) = (directory.path().join("vipd"), directory.path().join("image.tar"));
    let mut bytes = fs::read(static_vipd()).unwrap();
    bytes.resize(bytes.len().max(MAX_IMAGE_BYTES), 0);
    fs::write(&binary, bytes).unwrap();

    let mut build = Command::new(source_path("deploy/image/build"));
    let finished = run(build.env_remove("MAX_IMAGE_BYTES").arg("--binary").arg(binary).arg("--output").arg(&archive));
    assert!(finished.stderr.contains(&format!("the limit is {MAX_IMAGE_BYTES}.")), "{finished:?}");
    assert!(!finished.succeeded() && !archive.exists());
}

#[test]
fn a_binary_that_needs_libraries_is_kept_out_of_the_image() {
    let directory = tempfile::tempdir().unwrap();
    let mut build = Command::new(source_path("deploy/image/build"));
    let finished = run(build.args(["--binary", "/bin/sh", "--output"]).arg(directory.path().join("image.tar")));
    assert!(!finished.succeeded() && finished.stderr.contains("needs shared libraries"), "{finished:?}");
    assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 0);
}

#[test]
fn the_debian_package_installs_and_purges_and_leaves_the_administrators_file() {
    let directory = tempfile::tempdir().unwrap();
    let shell = |script: &str| shell(directory.path(), script);
    let mut build = Command::new(source_path("deploy/deb/build"));
    run(build.arg("--binary").arg(vipd_path()).arg("--output").arg(directory.path())).expect_success();
    assert_eq!(shell("dpkg-deb --field *.deb Version").trim(), env!("CARGO_PKG_VERSION").replacen('-', "~", 1));
    assert!(shell("dpkg-deb --field *.deb Depends").contains("libc6 (>= "));

    let dpkg = "dpkg --root=\"$PWD/root\" --log=log --force-depends --force-script-chrootless";
    shell(&format!("mkdir -p root/var/lib/dpkg && {dpkg} --install *.deb"));
    assert_eq!(shell("cat root/lib/systemd/system/vipd.service"), read_source("deploy/systemd/vipd.service"));
    assert!(shell("gzip -dc root/usr/share/man/man1/vipd-run.1.gz").contains(r"\-\-control\-plane"));
    shell("test -s root/usr/share/man/man1/vipd.1.gz && test -s root/usr/share/bash-completion/completions/vipd");
    let users = shell("systemd-sysusers --dry-run --root=\"$PWD/root\" 2>&1");
    assert!(users.contains("Creating user 'vipd'"), "{users}");
    shell("cp root/usr/share/doc/vipd/examples/vipd.yaml root/etc/vipd");
    shell("root/usr/bin/vipd run --dry-run --config root/etc/vipd/vipd.yaml");

    shell(&format!("{dpkg} --install *.deb && {dpkg} --purge vipd"));
    assert_eq!(shell("find root -type f ! -path 'root/var/*'"), "root/etc/vipd/vipd.yaml\n");
}

#[test]
fn the_release_workflow_passes_actionlint() {
    run(Command::new(kubernetes_program("actionlint")).arg(source_path(".github/workflows/release.yml")))
        .expect_success();
}
