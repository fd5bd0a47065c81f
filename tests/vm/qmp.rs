//! A client for QEMU's JSON protocol, which both its monitor and its guest agent speak.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Mutex;

use serde_json::{Value, json};

use crate::lab::{TIMEOUT, wait_for};

pub struct Qmp(Mutex<BufReader<UnixStream>>);

impl Qmp {
    pub fn connect(path: &Path) -> Self {
        let socket = wait_for("QEMU listens", || UnixStream::connect(path).ok());
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        Self(Mutex::new(BufReader::new(socket)))
    }

    /// A call to the guest agent waits in the socket until the machine has booted.
    #[track_caller]
    pub fn call(&self, command: &str, arguments: Value) -> Value {
        let request = json!({ "execute": command, "arguments": arguments });
        self.0.lock().unwrap().get_mut().write_all(format!("{request}\n").as_bytes()).unwrap();
        self.read_until(command, |mut message| {
            assert!(message["error"].is_null(), "{request} failed: {message}");
            message.get_mut("return").map(Value::take)
        })
    }

    #[track_caller]
    pub fn wait_for_event(&self, name: &str) {
        self.read_until(name, |message| (message["event"] == name).then_some(()));
    }

    #[track_caller]
    fn read_until<T>(&self, what: &str, mut pick: impl FnMut(Value) -> Option<T>) -> T {
        let mut socket = self.0.lock().unwrap();
        let mut messages = (&mut *socket).lines().map_while(Result::ok);
        let found = messages.find_map(|line| pick(serde_json::from_str(&line).unwrap()));
        found.unwrap_or_else(|| panic!("QEMU exited or fell silent while the test waited for {what}"))
    }
}
