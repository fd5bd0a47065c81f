//! Kubeconfigs that kubectl accepts: tokens, plugins, unusual certificates and server names.

use std::fs;

use serde_json::{Value, json};

use super::SHORT_LEASE;
use crate::lab::*;

/// One node, and an API server on the router. `prepare` makes the files that the server's flags name.
fn lone_node(prepare: impl FnOnce(&Host), api_flags: &[&str]) -> (Cluster, Host) {
    let plan = Lab::with_nodes(["a"]).flags(["--kubeconfig=vip.conf", "--lease=kube-system/plndr-cp-lock"]);
    let cluster = plan.flags(SHORT_LEASE).cluster();
    prepare(cluster.lab.router());
    cluster.start_api_with(cluster.lab.router(), api_flags);
    cluster.grant(Cluster::kube_vip_rules());
    let a = cluster.lab.node("a");
    (cluster, a)
}

fn openssl(host: &Host, arguments: &str) -> String {
    host.run(host.command("openssl").args(arguments.split_whitespace())).expect_success()
}

/// Writes `vip.conf` with this user, and with these fields of the cluster in place of the usual ones.
fn write_kubeconfig(cluster: &Cluster, user: Value, fields: Value) {
    let usual = fs::read_to_string(cluster.write_kubeconfig("vip.conf", "vip", cluster.lab.router().address()));
    let mut kubeconfig: Value = serde_json::from_str(&usual.unwrap()).unwrap();
    for (name, value) in fields.as_object().into_iter().flatten() {
        kubeconfig["clusters"][0]["cluster"][name] = value.clone();
    }
    cluster.lab.note(format!("* the kubeconfig has {user} and {fields}"));
    kubeconfig["users"][0]["user"] = user;
    cluster.lab.write("vip.conf", kubeconfig.to_string());
}

/// Starts a new daemon, which knows no server but the kubeconfig's, and waits until it renews the Lease.
#[track_caller]
fn assert_logs_in(cluster: &Cluster, node: &Host, user: Value, fields: Value) {
    write_kubeconfig(cluster, user, fields);
    node.start_pod(&[]).wait_for_log("the store answers");
    cluster.wait_until_lease_names(node);
    assert!(node.terminate().success());
}

fn token() -> Value {
    json!({ "token": "vip-token" })
}

#[test]
fn token_files_old_certificates_and_names_with_two_addresses_work_as_for_kubectl() {
    let (cluster, a) = lone_node(|_| {}, &[]);
    let lab = &cluster.lab;

    let file = lab.write("token", "vip-token\n");
    assert_logs_in(&cluster, &a, json!({ "tokenFile": file }), Value::Null);
    assert_logs_in(&cluster, &a, json!({ "tokenFile": file, "token": "stale" }), Value::Null);
    assert_logs_in(&cluster, &a, json!({ "tokenFile": "missing", "token": "vip-token" }), Value::Null);

    // From 3.2, openssl makes a version 1 certificate only on request.
    let version_1 = if openssl(&a, "version").contains("OpenSSL 3.0") { "" } else { "-x509v1" };
    let issue = "req -x509 -config /dev/null -key vip.key -subj /CN=vip -CA ca.crt -CAkey ca.key -out v1.crt";
    openssl(&a, &format!("{issue} {version_1}"));
    assert!(openssl(&a, "x509 -in v1.crt -noout -text").contains("Version: 1 "));
    assert_logs_in(&cluster, &a, json!({ "client-certificate": "v1.crt", "client-key": "vip.key" }), Value::Null);

    // The resolver puts the loopback address first, and nothing listens there.
    lab.write("hosts", format!("127.0.0.1 kubernetes\n{} kubernetes\n", lab.router().address()));
    assert_logs_in(&cluster, &a, token(), json!({ "server": "https://kubernetes:6443" }));

    // A token that is replaced is used without a restart, and a proxy's URL is never parsed.
    lab.write("token", "stale\n");
    write_kubeconfig(&cluster, json!({ "tokenFile": file }), Value::Null);
    a.start_daemon(a.run_command().env("HTTPS_PROXY", "http://[not a URL"));
    a.wait_for_status("401 Unauthorized");
    lab.write("token", "vip-token\n");
    cluster.wait_until_lease_names(&a);
}

#[test]
fn an_unusual_server_certificate_is_accepted_or_the_error_has_the_fix() {
    let make_certificates = |host: &Host| {
        let make = |name: &str, more: &str| {
            let names = format!("-subj /CN={name} -addext subjectAltName=DNS:{name}");
            openssl(
                host,
                &format!("req -x509 -config /dev/null -nodes {names} -out {name}.crt -keyout {name}.key {more}"),
            );
        };
        let [p256, p521] = ["P-256", "P-521"].map(|curve| format!("-newkey ec -pkeyopt ec_paramgen_curve:{curve}"));
        let authority = "-addext basicConstraints=critical,CA:TRUE";
        make("self-signed", &format!("{p256} {authority}"));
        make("rsa-ca", &format!("-newkey rsa:2048 -sha512 {authority}"));
        make("p521-ca", &format!("{p521} {authority}"));
        make("rsa-sha512", &format!("{p256} -sha512 -CA rsa-ca.crt -CAkey rsa-ca.key"));
        make("ecdsa-sha512", &format!("{p256} -sha512 -CA ca.crt -CAkey ca.key"));
        make("by-p521", &format!("{p256} -CA p521-ca.crt -CAkey p521-ca.key"));
        make("with-p521", &format!("{p521} -CA ca.crt -CAkey ca.key"));
    };
    // The server shows each certificate to clients that ask for its name.
    let names = ["self-signed", "rsa-sha512", "ecdsa-sha512", "by-p521", "with-p521"];
    let flags = names.map(|name| format!("--tls-sni-cert-key={name}.crt,{name}.key:{name},not-{name}"));
    let (cluster, a) = lone_node(make_certificates, &flags.each_ref().map(String::as_str));
    let trusting = |authority, name| json!({ "certificate-authority": authority, "tls-server-name": name });

    assert_logs_in(&cluster, &a, token(), trusting("self-signed.crt", "self-signed"));
    assert_logs_in(&cluster, &a, token(), trusting("rsa-ca.crt", "rsa-sha512"));

    for (authority, name, error) in [
        ("self-signed.crt", "not-self-signed", "not valid for name"),
        ("ca.crt", "self-signed", "Add that very certificate to the trusted authorities"),
        ("self-signed.crt", "rsa-sha512", "UnknownIssuer"),
        ("ca.crt", "ecdsa-sha512", "Issue the certificate from an authority with RSA"),
        ("p521-ca.crt", "by-p521", "Issue the certificate from an authority with RSA"),
        ("ca.crt", "with-p521", "If its certificate has a P-521 key, issue it again with RSA"),
    ] {
        write_kubeconfig(&cluster, token(), trusting(authority, name));
        let daemon = a.start_pod(&[]);
        daemon.wait_for_log(error);
        assert!(daemon.log().contains(&format!("{}:6443 failed TLS", cluster.lab.router().address())));
        assert!(a.terminate().success());
        assert!(!daemon.log().contains("the store answers"), "{}", daemon.log());
    }
}

/// Each run takes longer than any request may. It prints in turn a certificate that expires without notice, a token
/// that says when it expires, and a token that lasts.
const PLUGIN: &str = r#"
set -e
echo >> runs
sleep 4
soon() { date -u -d '+8 seconds' "+$1"; }
one_line() { sed 's/$/\\n/' "$1" | tr -d '\n'; }
case $(wc -l < runs) in
1)  openssl ca -batch -config ca.cnf -notext -enddate "$(soon %y%m%d%H%M%SZ)" -in brief.csr -out brief.crt >&2
    status="\"clientCertificateData\": \"$(one_line brief.crt)\", \"clientKeyData\": \"$(one_line vip.key)\"" ;;
2)  status="\"token\": \"vip-token\", \"expirationTimestamp\": \"$(soon %FT%TZ)\"" ;;
*)  status='"token": "vip-token"' ;;
esac
printf '{"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": {%s}}' "$status"
"#;

const OPENSSL_CA: &str = "
[ca]
default_ca = lab
[lab]
certificate = ca.crt
private_key = ca.key
database = issued
new_certs_dir = .
rand_serial = yes
default_md = sha256
policy = policy
[policy]
commonName = supplied
";

#[test]
fn a_slow_plugin_runs_again_when_its_credential_expires_and_only_then() {
    let (cluster, a) = lone_node(|_| {}, &[]);
    let lab = &cluster.lab;
    lab.write("ca.cnf", OPENSSL_CA);
    lab.write("issued", "");
    openssl(&a, "req -new -config /dev/null -key vip.key -subj /CN=vip -out brief.csr");
    let (version, script) = ("client.authentication.k8s.io/v1", lab.write("plugin", PLUGIN));
    let exec = json!({ "apiVersion": version, "command": "sh", "args": [script], "interactiveMode": "Never" });
    write_kubeconfig(&cluster, json!({ "exec": exec }), Value::Null);
    let runs = || fs::read_to_string(lab.path("runs")).unwrap_or_default().lines().count();

    // The store and its three watches all need the credential.
    let daemon = a.start_pod(&[]);
    wait_for_within(secs(90), "the plugin runs for the third time", || (runs() >= 3).then_some(()));
    let log = daemon.log();
    let first_answer = log.find("the store answers").expect("the store never answered");
    assert!(log[first_answer..].contains("401 Unauthorized"), "the certificate did not work and then expire:\n{log}");

    (0..5).for_each(|_| cluster.wait_until_lease_names(&a));
    assert_eq!(runs(), 3);
    assert!(!daemon.log().contains("vip-token") && !daemon.log().contains("PRIVATE KEY"));
}

#[test]
fn the_manager_reports_a_plugin_that_has_not_finished_and_lets_it_run_on() {
    let (cluster, a) = lone_node(|_| {}, &[]);
    cluster.add_node_object(&a);
    let script = r#"echo >> runs; until [ -e go ]; do sleep 0.1; done; echo '{"status": {"token": "vip-token"}}'"#;
    let exec = json!({ "apiVersion": "client.authentication.k8s.io/v1", "command": "sh", "args": ["-c", script] });
    write_kubeconfig(&cluster, json!({ "exec": exec }), Value::Null);
    let settings = "cp_enable=true bgp_enable=true address=203.0.113.1 annotation=example.com k8s_config_file=vip.conf";
    let variables = settings.split(' ').filter_map(|word| word.split_once('='));
    let daemon = a.start_daemon(a.pod_command(vipd_path(), None).arg("manager").envs(variables));
    daemon.wait_for_log("the credential plugin has not finished");
    cluster.lab.write("go", "");
    daemon.wait_for_log("example.com/node-asn is missing");
    assert_eq!(fs::read_to_string(cluster.lab.path("runs")).unwrap(), "\n");
}
