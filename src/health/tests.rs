use std::process::Stdio;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio::time::timeout;

use super::*;
use crate::config::Command;
use crate::election::Thresholds;

const LONG: Duration = Duration::from_secs(30);
const SHORT: Duration = Duration::from_millis(300);

fn shell(script: &str) -> CheckTarget {
    CheckTarget::Exec(Command { program: "sh".into(), arguments: vec!["-c".into(), script.into()], user: None })
}

/// Checks a server that sends `answer` and then keeps the connection open.
async fn check_http(answer: &'static str, deadline: Duration) -> CheckResult {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/ready?token=hush", listener.local_addr().unwrap()).parse().unwrap();
    tokio::spawn(async move {
        let (mut stream, _) = listener.accept().await.unwrap();
        let _ = stream.read(&mut [0; 1024]).await;
        stream.write_all(answer.as_bytes()).await.unwrap();
        std::future::pending::<()>().await;
    });
    Checker::new(CheckTarget::Http { url, ca_file: None, insecure: false }).check(deadline).await
}

#[tokio::test]
async fn http_statuses_are_ranked_and_an_endless_body_is_not_awaited() {
    for (answer, expected) in [
        ("HTTP/1.1 200 OK\r\ncontent-length: 99999999999\r\n\r\n", Outcome::Passed),
        ("HTTP/1.1 200 OK\r\nServer : old\r\n\r\n", Outcome::Passed),
        ("HTTP/1.0 200 OK\r\nServer: old\r\n\tand folded\r\n\r\n", Outcome::Passed),
        ("HTTP/1.1 200\nX Y: z\nno colon\n\n", Outcome::Passed),
        ("HTTP/1.1 302 Found\r\n\r\n", Outcome::Passed),
        ("HTTP/1.1 403 Forbidden\r\n\r\n", Outcome::Unauthorised),
        ("HTTP/1.1 404 Not Found\r\n\r\n", Outcome::Down),
        ("HTTP/1.1 503 Service Unavailable\r\n\r\n", Outcome::Struggling),
        ("SSH-2.0-OpenSSH\r\n", Outcome::Down),
    ] {
        let CheckResult { outcome, reason: why } = check_http(answer, LONG).await;
        assert_eq!(outcome, expected, "{why}");
        assert!(!why.contains("hush"), "{why}");
    }
}

/// Checks a server whose `/app/ready` redirects to `location`, in which `PORT` stands for its port.
async fn check_redirect(location: &str) -> CheckResult {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let redirect = format!("302 Found\r\nlocation: {}", location.replace("PORT", &address.port().to_string()));
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            let mut request = [0; 1024];
            let _ = stream.read(&mut request).await;
            let answer = match String::from_utf8_lossy(&request).split([' ', '?']).nth(1).unwrap() {
                "/app/ready" => &redirect,
                "/app/up" => "200 OK",
                "/app/down" => "503 Service Unavailable",
                _ => "404 Not Found",
            };
            stream.write_all(format!("HTTP/1.1 {answer}\r\n\r\n").as_bytes()).await.unwrap();
        }
    });
    let url = format!("http://{address}/app/ready").parse().unwrap();
    Checker::new(CheckTarget::Http { url, ca_file: None, insecure: false }).check(LONG).await
}

#[tokio::test]
async fn a_redirect_on_the_same_host_is_followed() {
    for (location, expected, ending) in [
        ("/app/down?token=hush", Outcome::Struggling, "/app/down, which answered 503 Service Unavailable"),
        ("down", Outcome::Struggling, "503 Service Unavailable"),
        ("../app/./down?a=b c|é#part", Outcome::Struggling, "503 Service Unavailable"),
        ("http://127.0.0.1:PORT/app/down", Outcome::Struggling, "503 Service Unavailable"),
        ("//127.0.0.1:PORT/app/up", Outcome::Passed, "200 OK"),
        ("/gone", Outcome::Down, "404 Not Found"),
        ("ready", Outcome::Down, "redirected 10 times without an answer"),
        ("http://127.0.0.2:PORT/app/down", Outcome::Passed, "/app/ready answered 302 Found"),
    ] {
        let CheckResult { outcome, reason: why } = check_redirect(location).await;
        assert_eq!(outcome, expected, "{location}: {why}");
        assert!(why.ends_with(ending) && !why.contains("hush"), "{location}: {why}");
    }
}

#[tokio::test]
async fn a_server_that_accepts_and_hangs_is_struggling() {
    let CheckResult { outcome, reason: why } = check_http("", SHORT).await;
    assert_eq!(outcome, Outcome::Struggling);
    assert!(why.ends_with("/ready did not answer in 300ms"), "{why}");
}

#[tokio::test]
async fn a_port_passes_only_while_it_listens() {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let port = socket.local_addr().unwrap().port();
    let mut checker = Checker::new(CheckTarget::Tcp { host: "127.0.0.1".into(), port });
    let CheckResult { outcome, reason: why } = checker.check(LONG).await;
    assert_eq!((outcome, why), (Outcome::Down, format!("127.0.0.1:{port} refused the connection")));
    let _listener = socket.listen(1).unwrap();
    assert_eq!(checker.check(LONG).await.outcome, Outcome::Passed);
}

#[tokio::test]
async fn a_failed_command_is_down_and_its_last_line_says_why() {
    let mut checker = Checker::new(shell("seq 20000; echo disk full >&2; exit 3"));
    let CheckResult { outcome, reason: why } = checker.check(LONG).await;
    assert_eq!((outcome, &*why), (Outcome::Down, "sh failed (exit status: 3): disk full"));
}

#[tokio::test]
async fn a_link_passes_only_if_it_exists_and_is_up() {
    for name in ["no-such-link", "a-name-that-only-an-alternative-name-can-be"] {
        let CheckResult { outcome, reason } = Checker::new(CheckTarget::Link(name.into())).check(LONG).await;
        assert_eq!((outcome, reason), (Outcome::Down, format!("the link {name} does not exist")));
    }
    assert_eq!(Checker::new(CheckTarget::Link("lo".into())).check(LONG).await.outcome, Outcome::Passed);
}

#[tokio::test]
async fn a_process_passes_until_it_ends_even_if_nobody_reaps_it() {
    let directory = tempfile::tempdir().unwrap();
    let name = format!("{}) a long name", std::process::id());
    std::os::unix::fs::symlink("/bin/sh", directory.path().join(&name)).unwrap();
    let mut child = std::process::Command::new(directory.path().join(&name)).stdin(Stdio::piped()).spawn().unwrap();
    let mut checker = Checker::new(CheckTarget::Process(name));
    let mut reach = async |outcome| while checker.check(LONG).await.outcome != outcome {};
    timeout(LONG, reach(Outcome::Passed)).await.expect("the process was not found");
    child.kill().unwrap();
    timeout(LONG, reach(Outcome::Down)).await.expect("a zombie passed");
    child.wait().unwrap();
}

fn often(target: CheckTarget, weight: i16) -> Check {
    let thresholds = Thresholds { rise: 1, fall: 2, is_patient: false, starts_failed: false };
    Check {
        name: None,
        target,
        interval: Duration::from_millis(1),
        timeout: LONG,
        thresholds,
        weight,
        is_reversed: false,
    }
}

/// The first reports of these checks: the outcome and the weight.
async fn reports<const N: usize>(checks: Vec<Check>) -> [(Outcome, i16); N] {
    let (sender, mut receiver) = mpsc::unbounded_channel();
    let _task = Task::spawn(run(checks, History::default(), move |states, _| {
        _ = sender.send((worst(states).outcome, weight(states)))
    }));
    let mut reports = Vec::new();
    while reports.len() < N {
        reports.extend(receiver.recv().await);
    }
    reports.try_into().unwrap()
}

#[tokio::test]
async fn checks_never_overlap_however_short_the_interval() {
    let directory = tempfile::tempdir().unwrap();
    let script = format!("cd '{}' && mkdir busy && sleep 0.05 && rmdir busy", directory.path().display());
    assert_eq!(reports(vec![often(shell(&script), 0)]).await, [(Outcome::Passed, 0); 5]);
}

#[tokio::test]
async fn the_first_report_has_every_weight_and_weights_leave_readiness_alone() {
    let reversed = Check { is_reversed: true, ..often(shell("false"), 16) };
    let weighted = [("sleep 0.1", 1), ("false", 2), ("true", -4), ("false", -8)];
    let checks = weighted.map(|(script, weight)| often(shell(script), weight)).into_iter().chain([reversed]);
    assert_eq!(reports(checks.collect()).await, [(Outcome::Passed, 1 - 8 + 16)]);
}

#[tokio::test]
async fn a_failure_is_reported_while_another_check_hangs() {
    let checks = vec![often(shell("sleep 100"), 0), often(shell("false"), 0)];
    assert_eq!(reports(checks).await, [(Outcome::Failing, 0), (Outcome::Down, 0)]);
}

#[tokio::test]
async fn a_reversed_check_fails_if_its_command_cannot_be_run() {
    let missing = crate::config::Command { program: "/no/such/program".into(), arguments: Vec::new(), user: None };
    let check = Check { is_reversed: true, ..often(CheckTarget::Exec(missing), 0) };
    assert_eq!(reports(vec![check]).await, [(Outcome::Failing, 0), (Outcome::Down, 0)]);
}
