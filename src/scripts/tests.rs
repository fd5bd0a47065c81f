use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tempfile::TempDir;
use tokio::net::UnixListener;
use tokio::time::{sleep, timeout};

use super::*;
use crate::base::Task;
use crate::config::{HookKind, Layer, Sources, User};

const LONG: Duration = Duration::from_secs(30);

fn shell(script: &str) -> Command {
    Command { program: "sh".into(), arguments: vec!["-c".into(), script.into()], user: None }
}

/// The same with a user that needs no privilege: this one.
fn with_user(command: Command) -> Command {
    let [name, group] =
        [rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw()].map(|id| id.to_string());
    Command { user: Some(User { name, group: Some(group) }), ..command }
}

fn notice(hook: HookKind) -> Notice {
    let (reason, group, node_name) = ("a $(b); `c`".into(), "web".into(), "any; thing".into());
    Notice { hook, state: State::Fault, reason, group, vips: vec![[192, 0, 2, 10].into()], node_name, priority: 90 }
}

fn write(path: &Path, text: &str, mode: u32) {
    fs::write(path, text).unwrap();
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

/// Waits until the process whose id is in this file has ended.
async fn wait_for_end(file: &Path) {
    let stat = format!("/proc/{}/stat", fs::read_to_string(file).unwrap().trim());
    let ended = async {
        while fs::read_to_string(&stat).is_ok_and(|stat| !stat.contains(") Z ")) {
            sleep(Duration::from_millis(10)).await;
        }
    };
    timeout(LONG, ended).await.expect("the child lives on");
}

#[tokio::test]
async fn a_hook_gets_its_variables_and_is_not_held_up_by_a_background_child() {
    let script = shell(r#"(while echo; do sleep 0.1; done) & test "$VIPD_REASON $VIPD_EVENT" = 'a $(b); `c` lost'"#);
    run(&script, Some(&notice(HookKind::Fault)), LONG, drop).await.unwrap();
}

#[tokio::test]
async fn output_is_passed_on_in_clean_lines_and_within_limits() {
    let mut lines = Vec::new();
    let script = shell(r"printf 'one\r\n\n\033[2J\377\n'; echo two >&2; head -c 100000 /dev/zero | tr '\0' x; seq 500");
    run(&script, None, LONG, |line| lines.push(line)).await.unwrap();
    assert_eq!(lines[..4], ["one", " [2J\u{fffd}", "two", &"x".repeat(300)]);
    assert_eq!(lines[100..], ["(the output after 100 lines is left out)"]);
}

#[tokio::test]
async fn a_command_that_overruns_is_killed_with_its_children() {
    let directory = TempDir::new().unwrap();
    let file = directory.path().join("child");
    let script = shell(&format!("sleep 100 & echo $! > '{}'; wait", file.display()));
    assert_eq!(
        run(&script, None, Duration::from_secs(2), drop).await.unwrap_err(),
        "sh did not finish in 2s, and was killed"
    );
    wait_for_end(&file).await;
}

#[tokio::test]
async fn what_keeps_a_command_from_starting_is_named() {
    let directory = TempDir::new().unwrap();
    let program = |path: &Path| Command { program: path.display().to_string(), arguments: Vec::new(), user: None };
    let script = directory.path().join("script");
    for (text, mode, words) in [
        ("#!/bin/sh\n", 0o644, "chmod +x"),
        ("#!/bin/sh\r\n", 0o755, "CRLF"),
        ("\u{feff}#!/bin/sh\n", 0o755, "its first line must be"),
        ("#! /no/python -u\n", 0o755, "interpreter \"/no/python\" does not exist"),
    ] {
        write(&script, text, mode);
        assert!(obstacle(&program(&script)).await.expect(words).contains(words), "{words}");
    }
    write(&script, "#!/bin/sh\n", 0o700);
    assert_eq!(obstacle(&program(&script)).await, None);

    let by = |name: &str| Command { user: Some(User { name: name.into(), group: None }), ..program(&script) };
    assert!(obstacle(&by("nobody")).await.unwrap().contains("the user nobody may not"));
    for (command, words) in [
        (by("no-such-user"), "there is no user no-such-user"),
        (program("/no/such/program".as_ref()), "does not exist"),
        (program("no-such-program".as_ref()), "no directory of PATH"),
        (program(directory.path()), "not a file"),
    ] {
        assert!(run(&command, None, LONG, drop).await.unwrap_err().contains(words), "{words}");
    }
}

/// A runner, with its file and its socket in a directory.
struct Runner {
    directory: TempDir,
    _task: Task,
}

impl Runner {
    fn start(settings: &str) -> Self {
        let directory = TempDir::new().unwrap();
        fs::set_permissions(directory.path(), Permissions::from_mode(0o700)).unwrap();
        let sources = Sources::new(Layer::default(), [("VIPD_CONFIG".into(), directory.path().join("file").into())]);
        let listener = UnixListener::bind(directory.path().join("socket")).unwrap();
        let runner = Self { directory, _task: Task::spawn(runner::serve(listener, sources.unwrap())) };
        runner.configure(settings, 0o644);
        runner
    }

    fn configure(&self, settings: &str, mode: u32) {
        let user = with_user(shell("")).user.unwrap();
        write(&self.directory.path().join("file"), &format!("script-user: '{user}'\nnode-name: one\n{settings}"), mode);
    }

    async fn run(&self, command: Command, notice: Option<Notice>) -> Result<Vec<String>, String> {
        let (request, mut lines) = (Request::Run { command, notice, timeout: LONG }, Vec::new());
        protocol::ask(&self.directory.path().join("socket"), &request, |line| lines.push(line)).await.map(|()| lines)
    }
}

#[tokio::test]
async fn the_runner_runs_only_what_its_settings_give_and_cleans_what_a_hook_is_told() {
    let script = "echo $0 $* / $VIPD_STATE / $VIPD_REASON / $VIPD_NODE_NAME";
    let runner = Runner::start(&format!("groups:\n- name: web\n  check: exec:sh -c false\n  notify: sh -c '{script}'"));
    let (check, hook, told) = (with_user(shell("false")), with_user(shell(script)), notice(HookKind::Notify));
    assert_eq!(runner.run(check.clone(), None).await.unwrap_err(), "sh failed (exit status: 1)");
    let lines = runner.run(hook.clone(), Some(told.clone())).await.unwrap();
    assert_eq!(lines, ["INSTANCE web FAULT 90 / fault / a b c / one"]);

    let other_user = Some(User { name: "nobody".into(), group: None });
    for (command, notice) in [
        (with_user(shell("true")), None),
        (Command { user: None, ..check.clone() }, None),
        (Command { user: other_user, ..check.clone() }, None),
        (check, Some(told.clone())),
        (hook.clone(), None),
        (hook, Some(Notice { group: "../../etc".into(), ..told })),
    ] {
        assert!(runner.run(command, notice).await.unwrap_err().contains("no such command"));
    }
}

#[tokio::test]
async fn the_runner_learns_new_commands_only_from_a_safe_file_and_outlasts_a_broken_one() {
    let runner = Runner::start("check: exec:sh -c 'echo old'");
    let [old, new] = ["echo old", "echo new"].map(|script| with_user(shell(script)));
    assert_eq!(runner.run(old.clone(), None).await.unwrap(), ["old"]);
    for (settings, mode, words) in [
        ("check: exec:sh -c 'echo new'", 0o666, "not only root can change"),
        ("chekc:", 0o644, "cannot read its settings"),
    ] {
        runner.configure(settings, mode);
        assert!(runner.run(new.clone(), None).await.unwrap_err().contains(words), "{words}");
        assert_eq!(runner.run(old.clone(), None).await.unwrap(), ["old"]);
    }
    runner.configure("check: exec:sh -c 'echo new'", 0o644);
    assert_eq!(runner.run(new, None).await.unwrap(), ["new"]);
}

#[tokio::test]
async fn the_runner_kills_a_command_whose_daemon_has_gone() {
    let runner = Runner::start("");
    let file = runner.directory.path().join("child");
    let script = format!("sleep 100 & echo $! > {}; echo started; wait", file.display());
    runner.configure(&format!("check: exec:sh -c '{script}'"), 0o644);
    let request = Request::Run { command: with_user(shell(&script)), notice: None, timeout: 10 * LONG };
    let (socket, started) = (runner.directory.path().join("socket"), tokio::sync::Notify::new());
    tokio::select! {
        result = protocol::ask(&socket, &request, |_| started.notify_one()) => panic!("it ended: {result:?}"),
        () = started.notified() => {}
    }
    wait_for_end(&file).await;
}
