//! From files and variables to credentials or errors.

use std::fs;

use proptest::prelude::*;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;

const YAML: &str = "\
clouds:
  one:
    auth:
      auth_url: https://cloud.example:5000/v3
      username: ada
      password: 0123
      project_name: demo
      domain_name: Labs
    region_name: North
";
const CONF: &str = "\
[Global]
auth-url=https://cloud.example:5000/v3
username=ada
password=0123
tenant-name=demo
domain-name=Labs
region=North
";

/// The files are in a directory that is searched, and that `DIR` stands for. One named `given` is named by the
/// settings.
fn find(files: &[(&str, &str)], variables: &[(&str, &str)]) -> Result<Option<Credentials>, String> {
    let directory = TempDir::new().unwrap();
    let (at, shown) = (directory.path(), directory.path().to_str().unwrap());
    files.iter().for_each(|(name, text)| fs::write(at.join(name), text).unwrap());
    let variables = variables.iter().map(|(name, value)| (name.to_string(), value.replace("DIR", shown))).collect();
    let environment = Environment { variables, directories: vec![at.into()], cloud_conf: at.join("cloud.conf") };
    let access = CloudAccess { credentials: Some(at.join("given")).filter(|it| it.exists()), ..Default::default() };
    environment.credentials(&access).map_err(|error| error.to_string().replace(shown, "DIR"))
}

#[track_caller]
fn found(files: &[(&str, &str)], variables: &[(&str, &str)]) -> Credentials {
    Credentials { origin: String::new(), ..find(files, variables).unwrap().unwrap() }
}

fn given(text: &str) -> Credentials {
    found(&[("given", text)], &[])
}

fn login(credentials: &Credentials) -> Value {
    serde_json::from_slice::<Value>(credentials.login.expose()).unwrap()["auth"].take()
}

fn password(credentials: &Credentials) -> Value {
    login(credentials)["identity"]["password"]["user"]["password"].take()
}

const VARIABLES: [(&str, &str); 7] = [
    ("OS_AUTH_URL", "https://cloud.example:5000/v3"),
    ("OS_USERNAME", "ada"),
    ("OS_PASSWORD", "0123"),
    ("OS_TENANT_NAME", "demo"),
    ("OS_USER_DOMAIN_NAME", "Labs"),
    ("OS_REGION_NAME", "North"),
    ("OS_ENDPOINT_TYPE", "publicURL"),
];

#[test]
fn every_source_gives_the_same_login() {
    let (expected, domain) = (given(YAML), json!({ "name": "Labs" }));
    let user = json!({ "name": "ada", "domain": domain, "password": "0123" });
    let identity = json!({ "methods": ["password"], "password": { "user": user } });
    let scope = json!({ "project": { "name": "demo", "domain": domain } });
    assert_eq!(login(&expected), json!({ "identity": identity, "scope": scope }));
    assert_eq!((expected.region.as_deref(), &*expected.interface), (Some("North"), "public"));

    assert_eq!(given(CONF), expected);
    assert_eq!(found(&[], &VARIABLES), expected);
    assert_eq!(found(&[("clouds.yml", YAML)], &[]), expected);
    assert_eq!(found(&[("cloud.conf", CONF)], &[]), expected);
    assert_eq!(found(&[("other", YAML)], &[("OS_CLIENT_CONFIG_FILE", "DIR/other")]), expected);
    assert_eq!(
        found(&[("given", "[global]\nuse-clouds\nclouds-file=other\ncloud=one"), ("other", YAML)], &[]),
        expected
    );
    assert_eq!(find(&[], &[("OS_REGION_NAME", "North")]), Ok(None));
    assert!(!format!("{expected:?}").contains("0123"));
}

#[test]
fn files_work_as_editors_save_them() {
    for text in [YAML, CONF] {
        assert_eq!(given(&format!("\u{feff}# a comment\n\n{}", text.replace('\n', " \r\n"))), given(YAML));
    }
    let spaced = CONF.replace('=', " = \"").replace('\n', "\" ; why\n").replace("[Global]\"", "[Global]");
    assert_eq!(given(&format!("{spaced}[LoadBalancer]\npassword=another\nnot a setting")), given(YAML));
    assert_eq!(password(&given(&CONF.replace("0123", r#"" a\"b\\c;#= " # why"#))), r#" a"b\c;#= "#);
}

#[test]
fn the_sources_have_an_order() {
    let file = YAML.replace("0123", "file");
    let files = [("clouds.yaml", &*file), ("cloud.conf", CONF)];
    assert_eq!(password(&found(&files, &[])), "file");
    assert_eq!(password(&found(&files, &VARIABLES)), "0123");
    assert_eq!(password(&found(&files, &[&VARIABLES[..], &[("OS_CLOUD", "one")]].concat())), "file");
    assert_eq!(password(&found(&[("given", &file)], &VARIABLES)), "file");

    let secure = ("secure.yaml", "clouds: {two: {auth: {password: other}}, one: {auth: {password: secure}}}");
    assert_eq!(password(&found(&[files[0], secure], &[])), "secure");
    let from_horizon = YAML.replace("password: 0123", "");
    assert_eq!(password(&found(&[("clouds.yaml", &from_horizon)], &[("OS_PASSWORD", "typed")])), "typed");

    let with_profile = YAML.replace("auth_url", "comment") + "    profile: vendor\n";
    let vendor = "public-clouds: {vendor: {region_name: South, auth: {auth_url: 'https://cloud.example:5000/v3'}}}";
    assert_eq!(found(&[("clouds.yaml", &with_profile), ("clouds-public.yaml", vendor)], &[]), given(YAML));
}

#[test]
fn regions_and_tls_are_read() {
    let regions = YAML.replace("region_name: North", "regions: [South, {name: West, values: {interface: internal}}]");
    let (south, west) = (given(&regions), found(&[("given", &regions)], &[("OS_REGION_NAME", "West")]));
    assert_eq!((south.region.as_deref(), &*south.interface), (Some("South"), "public"));
    assert_eq!((west.region.as_deref(), &*west.interface), (Some("West"), "internal"));

    let text = format!("{YAML}    verify: False\n    cacert: ca.pem\n    cert: /both.pem\n");
    let Tls { ca_file, identity, insecure } = found(&[("given", &text), ("ca.pem", "")], &[]).tls;
    assert!(insecure && ca_file.is_some_and(|file| file.is_absolute()));
    assert_eq!(identity, Some(("/both.pem".into(), "/both.pem".into())));
}

#[test]
fn an_error_names_its_cause_and_never_the_password() {
    for (text, cause) in [
        (String::new(), "DIR/given holds no OpenStack credentials"),
        (format!("{YAML}  two: {{}}"), "several clouds: \"one\", \"two\""),
        (YAML.replace("auth_url", "url"), "there is no auth_url in the cloud \"one\" of DIR/given"),
        (YAML.replace("https://", "https://ada:0123@"), "cannot hold a user or a password"),
        (YAML.replace("password", "pass"), "there is no password"),
        (YAML.replace("project_name", "project"), "there is no project_name or project_id"),
        (format!("{YAML}    auth_type: v3oidcpassword"), "cannot log in with the auth_type \"oidcpassword\""),
        (format!("{YAML}    interface: private"), "Choose one of: public, internal, admin"),
        (YAML.replace("0123", "\"0123"), "not valid YAML"),
        (CONF.replace("0123", "\"0123"), "line 4 of DIR/given\n  A quote is not closed"),
        (CONF.replace("=0123", ": 0123"), "line 4 of DIR/given\n  Write a name"),
    ] {
        let error = find(&[("given", &text)], &[]).unwrap_err();
        assert!(error.contains(cause) && !error.contains("0123"), "{error}");
    }
    assert!(find(&[("clouds.yaml", YAML)], &[("OS_CLOUD", "won")]).unwrap_err().contains("It has \"one\""));
    assert!(find(&[], &[("OS_CLOUD", "one")]).unwrap_err().contains("there is no clouds.yaml"));
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_quoted_password_arrives_as_it_is(secret in r#"[ -~é"\\#;]{1,20}"#) {
        let typed = Value::from(&*secret).to_string();
        for text in [YAML, CONF] {
            prop_assert_eq!(password(&given(&text.replace("0123", &typed))), &*secret);
        }
    }
}
