//! Each kind of credential, against Keystone.

use super::*;
use crate::cloud::*;

#[test]
fn each_kind_of_credential_logs_in_and_each_fault_is_explained() {
    let project = Project::new(Lab::with_nodes(["a"]));
    let ([a], admin, name) = (project.each_server(), &project.cloud.services.admin, &project.name);
    let authority = project.cloud.services.authority.display().to_string();
    let ensure = format!("ensure --vip {VIP} --network cluster --dry-run");
    let with =
        |text: &str| openstack(&a, &format!("{ensure} --credentials {}", project.lab.write("credentials", text)));
    let works = |finished| expect(finished, 0, &["would    reserve"]);
    let (yaml, user) = (project.clouds_yaml(), admin.keystone("GET", &format!("users?name={name}"), Value::Null));
    let user = user["users"][0]["id"].as_str().unwrap();

    let secret = r#"a "secret" \ with; #marks"#;
    let credential = json!({ "application_credential": { "name": "vipd", "secret": secret } });
    let credential = project.member.keystone("POST", &format!("users/{user}/application_credentials"), credential);
    let id = credential["application_credential"]["id"].as_str().unwrap();
    // Keystone would refuse the project as a scope.
    works(with(&format!(
        "[Global]\nauth-url={KEYSTONE}\napplication-credential-id={id}\napplication-credential-secret={secret:?}\n\
         tenant-name={name}\nregion={REGION}\nca-file={authority}\n"
    )));
    let variables = [
        ("OS_AUTH_URL", KEYSTONE.trim_end_matches("v3")),
        ("OS_APPLICATION_CREDENTIAL_NAME", "vipd"),
        ("OS_APPLICATION_CREDENTIAL_SECRET", secret),
        ("OS_USERNAME", name),
        ("OS_REGION_NAME", REGION),
        ("OS_CACERT", &authority),
    ];
    works(a.run(a.command(vipd_path()).arg("openstack").args(ensure.split(' ')).envs(variables)));

    // The kind that Magnum gives a cluster.
    let trustee = format!("{name}-trustee");
    let trustee = admin.keystone("POST", "users", json!({ "user": { "name": trustee, "password": PASSWORD } }));
    let trustee = trustee["user"]["id"].as_str().unwrap();
    let trust = json!({ "trust": {
        "trustor_user_id": user, "trustee_user_id": trustee, "project_id": project.id,
        "impersonation": true, "roles": [{ "name": "member" }],
    }});
    let trust = project.member.keystone("POST", "OS-TRUST/trusts", trust)["trust"]["id"].take();
    works(with(&format!(
        "[Global]\nauth-url={KEYSTONE}\nuser-id={trustee}\npassword={PASSWORD}\ntrust-id={trust}\nregion={REGION}\n\
         tls-insecure=true\n"
    )));

    let refused = expect(with(&yaml.replace(PASSWORD, "mistyped")), 1, &["Keystone refused the credentials"]);
    assert!(!refused.contains("mistyped"));
    let untrusting = yaml.replace("cacert:", "comment:");
    expect(with(&untrusting), 1, &["unknown authority", "--openstack-ca-file"]);
    works(openstack(&a, &format!("{ensure} --credentials credentials --ca-file {authority}")));
    expect(with(&yaml.replace(KEYSTONE, NEUTRON)), 1, &["Keystone at 198.18.0.1:9696"]);

    // In the second region, Neutron's public address has its version, and nothing listens at the internal one.
    admin.keystone("POST", "regions", json!({ "region": { "id": "Second" } }));
    let service = admin.keystone("GET", "services?type=network", Value::Null)["services"][0]["id"].take();
    for (interface, url) in [("public", format!("{NEUTRON}/v2.0/")), ("internal", NEUTRON.replace("9696", "9697"))] {
        let endpoint = json!({ "service_id": service, "interface": interface, "region_id": "Second", "url": url });
        admin.keystone("POST", "endpoints", json!({ "endpoint": endpoint }));
    }
    let second = yaml.replace(REGION, "Second");
    works(with(&second));
    expect(with(&format!("{second}    interface: internal\n")), 1, &["198.18.0.1:9697 refused the connection"]);
    works(with(&yaml.replace("region_name:", "comment:")));
    expect(with(&yaml.replace(REGION, "Third")), 2, &["no public network endpoint in Third", "public in RegionOne"]);
}
