//! Readiness and the watchdog, as `sd_notify(3)` defines them. Outside systemd these do nothing.
//!
//! The sends never block, and an abstract socket works too.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;
use std::{env, io, process};

use rustix::time::{ClockId, clock_gettime};
use tokio::sync::watch;
use tokio::time::sleep;
use tracing::{error, warn};

use super::registry::Registry;

/// The groups have started, or wait as spares. It does not mean that this node holds a VIP.
pub fn ready() {
    notify("READY=1");
}

pub fn reloading() {
    let now = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default();
    notify(&format!("RELOADING=1\nMONOTONIC_USEC={}", now.as_micros()));
}

pub fn stopping() {
    notify("STOPPING=1");
}

/// Feeds the watchdog for as long as every election's and component's thread answers.
pub async fn ping_watchdog(registry: watch::Receiver<Registry>) {
    let number = |name| env::var(name).ok()?.parse::<u64>().ok();
    let is_for_this_process = number("WATCHDOG_PID").is_none_or(|pid| pid == u64::from(process::id()));
    let Some(micros) = number("WATCHDOG_USEC").filter(|micros| *micros > 0 && is_for_this_process) else { return };
    loop {
        let current = registry.borrow().clone();
        match current.poll().await {
            Ok(_) => notify("WATCHDOG=1"),
            Err(what) => error!("{what} is stuck, so systemd's watchdog is not fed"),
        }
        sleep(Duration::from_micros(micros / 4)).await;
    }
}

fn notify(state: &str) {
    let Some(name) = env::var_os("NOTIFY_SOCKET").filter(|name| !name.is_empty()) else { return };
    let send = || -> io::Result<usize> {
        let address = match name.as_bytes() {
            [b'@', name @ ..] => SocketAddr::from_abstract_name(name)?,
            _ => SocketAddr::from_pathname(&name)?,
        };
        let socket = UnixDatagram::unbound()?;
        socket.set_nonblocking(true)?;
        socket.send_to_addr(state.as_bytes(), &address)
    };
    if let Err(error) = send() {
        warn!("cannot notify systemd at {}: {error}", name.display());
    }
}
