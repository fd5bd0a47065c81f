use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

use super::*;

const LONG: Duration = Duration::from_secs(30);
const SHORT: Duration = Duration::from_millis(300);

fn shell(script: &str) -> Command {
    Command { program: "sh".into(), arguments: vec!["-c".into(), script.into()] }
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
    let CheckResult { outcome, reason: why } = execute(&shell("seq 100000; echo disk full >&2; exit 3"), LONG).await;
    assert_eq!((outcome, &*why), (Outcome::Down, "sh failed (exit status: 3): disk full"));
    let missing = Command { program: "/no/such/program".into(), arguments: Vec::new() };
    assert_eq!(execute(&missing, LONG).await.outcome, Outcome::Down);
}

#[tokio::test]
async fn a_command_gets_its_variables_and_is_not_held_up_by_a_background_child() {
    let script = shell(r#"(while echo; do sleep 0.1; done) & test "$WORD" = 'a $b'"#);
    run_command(&script, &[("WORD", "a $b".into())], LONG).await.unwrap();
}

#[tokio::test]
async fn a_command_that_overruns_is_killed_with_its_children() {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("child");
    let script = shell(&format!("sleep 100 & echo $! > '{}'; wait", file.display()));
    assert_eq!(execute(&script, Duration::from_secs(2)).await.outcome, Outcome::Struggling);
    let stat = format!("/proc/{}/stat", std::fs::read_to_string(file).unwrap().trim());
    let ended = async {
        while std::fs::read_to_string(&stat).is_ok_and(|stat| !stat.contains(") Z ")) {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    timeout(LONG, ended).await.expect("the child outlived the deadline");
}

#[tokio::test]
async fn checks_never_overlap_however_short_the_interval() {
    let directory = tempfile::tempdir().unwrap();
    let script = format!("cd '{}' && mkdir busy && sleep 0.05 && rmdir busy", directory.path().display());
    let target = CheckTarget::Exec(shell(&script));
    let check = Check { target, interval: Duration::from_millis(1), timeout: LONG };
    let (sender, mut outcomes) = tokio::sync::mpsc::unbounded_channel();
    tokio::spawn(run(check, move |outcome, _| sender.send(outcome).unwrap()));
    for _ in 0..5 {
        assert_eq!(outcomes.recv().await, Some(Outcome::Passed));
    }
}
