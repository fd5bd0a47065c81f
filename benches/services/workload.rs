//! The benchmark's Services. Each asks for its address, and has an EndpointSlice with one endpoint.

use std::fs::File;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::thread::sleep;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde_json::{Value, json};
use tokio::runtime::{self, Runtime};

use crate::lab::*;

const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
/// The API server takes minutes to create ten thousand, so those beyond this are put straight into etcd.
pub const THROUGH_THE_API: usize = 1000;
/// The most operations in one of etcd's transactions.
const PER_TRANSACTION: usize = 128;
/// The numbers of the Services that come and go.
const TEMPORARY: usize = 60_000;

pub struct Workload<'a> {
    cluster: &'a Cluster,
    /// It keeps its connection, as starting `curl` takes longer than what is measured.
    client: kube::Client,
    runtime: Runtime,
    pub size: usize,
    /// Each Service also has an IPv6 address, and the ports of the lab's clients.
    pub dual_stack: bool,
}

fn address(number: usize) -> IpAddr {
    Ipv4Addr::from_bits(Ipv4Addr::new(198, 18, 0, 1).to_bits() + number as u32).into()
}

fn address6(number: usize) -> IpAddr {
    Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 1, number as u16).into()
}

fn name(number: usize) -> String {
    format!("web-{number:05}")
}

fn slice(number: usize) -> Value {
    let conditions = json!({ "ready": true, "serving": true });
    json!({
        "metadata": { "name": name(number), "labels": { "kubernetes.io/service-name": name(number) } },
        "addressType": "IPv4",
        "endpoints": [{ "addresses": ["203.0.113.9"], "nodeName": "a", "conditions": conditions }],
        "ports": [{ "port": 80 }],
    })
}

impl<'a> Workload<'a> {
    pub fn new(cluster: &'a Cluster) -> Self {
        let file =
            Kubeconfig::read_from(cluster.write_kubeconfig("admin.conf", "admin", cluster.lab.router().address()));
        let runtime = runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let client = runtime.block_on(async {
            let config = kube::Config::from_custom_kubeconfig(file.unwrap(), &KubeConfigOptions::default()).await;
            let mut config = config.unwrap();
            config.proxy_url = None;
            kube::Client::try_from(config).unwrap()
        });
        Self { cluster, client, runtime, size: 0, dual_stack: false }
    }

    pub fn addresses(&self) -> Vec<IpAddr> {
        let ipv6 = (0..self.size).filter(|_| self.dual_stack).map(address6);
        (0..self.size).map(address).chain(ipv6).collect()
    }

    fn service(&self, number: usize) -> Value {
        if self.dual_stack {
            with_client_ports(load_balancer(&name(number), &[address(number), address6(number)]))
        } else {
            load_balancer(&name(number), &[address(number)])
        }
    }

    pub fn grow_to(&mut self, size: usize) {
        let created = self.size..size.min(THROUGH_THE_API);
        self.call_all(
            created.flat_map(|number| [("POST", SLICES, slice(number)), ("POST", SERVICES, self.service(number))]),
        );
        let stored = Vec::from_iter(self.size.max(THROUGH_THE_API)..size);
        if !stored.is_empty() {
            self.store(&stored);
        }
        self.size = size;
    }

    /// Copies the first Service and its slice, as the API server has them. The copies have their status and no cluster IP.
    fn store(&self, numbers: &[usize]) {
        let mut service = self.call("GET", &format!("{SERVICES}/{}", name(0)), Value::Null);
        (service["spec"]["clusterIP"], service["spec"]["clusterIPs"]) = (json!("None"), json!(["None"]));
        let ingress = json!({ "ip": address(0), "ipMode": "VIP", "ports": [{ "port": 80, "protocol": "TCP" }] });
        service["status"] = json!({ "loadBalancer": { "ingress": [ingress] } });
        let slice = self.call("GET", &format!("{SLICES}/{}", name(0)), Value::Null);
        for (key, mut model) in [("endpointslices", slice), ("services/specs", service)] {
            model["metadata"]["resourceVersion"].take();
            let (text, uid) = (model.to_string(), model["metadata"]["uid"].as_str().unwrap());
            let put = |&number: &usize| {
                let copy = text
                    .replace(&name(0), &name(number))
                    .replace(&address(0).to_string(), &address(number).to_string());
                let copy = copy.replace(uid, &format!("{}{number:012}", &uid[..24]));
                format!("put /registry/{key}/default/{} {copy:?}\n", name(number))
            };
            for numbers in numbers.chunks(PER_TRANSACTION) {
                let file =
                    self.cluster.lab.write("txn", format!("\n{}\n\n", String::from_iter(numbers.iter().map(put))));
                let host = self.cluster.lab.router();
                let mut etcdctl = self.cluster.etcd.ctl_command(host);
                let outcome = host.enter(|| etcdctl.arg("txn").stdin(File::open(&file).unwrap()).output()).unwrap();
                assert!(outcome.status.success(), "etcdctl: {}", String::from_utf8_lossy(&outcome.stderr));
            }
        }
        self.call("GET", &format!("{SERVICES}/{}", name(numbers[numbers.len() - 1])), Value::Null);
    }

    /// Gives the program that runs this long to write each Service's status.
    pub fn wait_for_status(&self, timeout: Duration) {
        let began = Instant::now();
        let has_status = |service: &Value| service["status"]["loadBalancer"]["ingress"].is_array();
        while began.elapsed() < timeout {
            let list = self.call("GET", &format!("{SERVICES}?limit={}", THROUGH_THE_API + 1), Value::Null);
            if list["items"]
                .as_array()
                .unwrap()
                .iter()
                .filter(|it| it["spec"]["type"] == "LoadBalancer")
                .all(has_status)
            {
                return;
            }
            sleep(millis(500));
        }
    }

    /// Creates one more Service, and returns its address and when the request was sent.
    pub fn add_one(&self, number: usize) -> (IpAddr, Instant) {
        self.call("POST", SLICES, slice(TEMPORARY + number));
        let asked = Instant::now();
        self.call("POST", SERVICES, self.service(TEMPORARY + number));
        (address(TEMPORARY + number), asked)
    }

    pub fn remove_one(&self, number: usize) {
        for collection in [SERVICES, SLICES] {
            self.call("DELETE", &format!("{collection}/{}", name(TEMPORARY + number)), Value::Null);
        }
    }

    /// The next program must not wait for the last one's.
    pub fn delete_leases(&self) {
        for keys in ["/registry/leases/default/", "/registry/leases/kube-system/plndr"] {
            self.cluster.etcd.try_ctl(self.cluster.lab.router(), &["del", "--prefix", keys]).expect_success();
        }
    }

    fn call(&self, method: &str, path: &str, body: Value) -> Value {
        self.call_all([(method, path, body)].into_iter()).remove(0)
    }

    fn call_all<'b>(&self, calls: impl Iterator<Item = (&'b str, &'b str, Value)> + Send) -> Vec<Value> {
        let (client, runtime) = (&self.client, &self.runtime);
        self.cluster.lab.router().enter(|| {
            let answers = stream::iter(calls).map(async |(method, path, body)| {
                let request =
                    hyper::Request::builder().method(method).uri(path).header("content-type", "application/json");
                let body = if body.is_null() { Vec::new() } else { body.to_string().into_bytes() };
                let answer = client.request::<Value>(request.body(body).unwrap()).await;
                answer.unwrap_or_else(|error| panic!("{method} {path}: {error}"))
            });
            runtime.block_on(answers.buffered(8).collect())
        })
    }
}
