//! `vipd wait`

mod progress;
mod steps;

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::bail;
use humantime::format_duration;
use tokio::time::{sleep, timeout};

use self::progress::Progress;
use self::steps::Waiter;
use crate::config::{Name, parse, vips};

const PAUSE: Duration = Duration::from_millis(300);

/// Wait until the VIP answers and, for a control plane, until /readyz passes through it
#[derive(clap::Args)]
#[command(after_help = "With no --vip, it waits for the daemon on this node, and then for its VIPs and local proxy.")]
pub struct Arguments {
    /// The address or DNS name to wait for, from any host. It may be repeated
    #[arg(long, value_name = "ADDR", value_delimiter = ',', value_parser = vip)]
    vip: Vec<String>,
    /// Give up after this long, and say which step is missing
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = patience)]
    timeout: Duration,
    /// Wait for an API server even if nothing listens yet. --api-port and --kubeconfig imply it
    #[arg(long)]
    control_plane: bool,
    /// The port of the API servers [default: 6443]
    #[arg(long, value_name = "PORT", value_parser = parse::port)]
    api_port: Option<u16>,
    /// A credential, for an API server that refuses an anonymous /readyz. It may appear later
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Wait until this TCP port accepts connections, for a VIP that is not a control plane's
    #[arg(long, value_parser = parse::port, conflicts_with_all = ["control_plane", "api_port", "kubeconfig"])]
    port: Option<u16>,
    /// How many times running every step must pass
    #[arg(long, value_name = "N", default_value = "5", value_parser = |text: &str| parse::number(1..=1000u32)(text))]
    passes: u32,
    /// Only this group of the local daemon, by its name or one of its VIPs
    #[arg(long, conflicts_with = "vip")]
    group: Option<String>,
}

fn vip(text: &str) -> Result<String, String> {
    let text = text.trim();
    if Name::is_one(text) { Ok(text.into()) } else { vips::address_of(text).map(|vip| vip.to_string()) }
}

fn patience(text: &str) -> Result<Duration, String> {
    parse::duration(Duration::from_secs(1)..=parse::DAY)(text)
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    let progress = Progress::start();
    let outcome = super::block_on(async {
        tokio::select! {
            outcome = timeout(arguments.timeout, wait(&arguments, &progress)) => Ok(outcome),
            never = progress.show() => match never {},
        }
    });
    progress.clear();
    match outcome? {
        Ok(done) => Ok(io::stdout().write_all(done.as_bytes())?),
        Err(_) => bail!("gave up after {}\n{}", format_duration(arguments.timeout), progress.account()),
    }
}

/// Every round takes every step afresh, so one failure starts the count again.
async fn wait(arguments: &Arguments, progress: &Progress) -> String {
    let (mut waiter, mut passes) = (Waiter::new(arguments), 0);
    loop {
        let mut done = Vec::new();
        let outcome = waiter.round(&mut done, progress).await;
        passes = if outcome.is_ok() { passes + 1 } else { 0 };
        match outcome {
            Ok(verdicts) if verdicts.is_empty() && passes == arguments.passes => {
                return "vipd runs, and has no VIP to wait for.\n".into();
            }
            Ok(verdicts) if passes == arguments.passes => return verdicts.join("\n") + "\n",
            Ok(_) => progress.counting(done, passes, arguments.passes),
            Err(missing) => progress.stuck(done, missing),
        }
        sleep(PAUSE).await;
    }
}
