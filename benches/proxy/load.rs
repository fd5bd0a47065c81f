//! The clients. Any failure ends the benchmark, so that no proxy gains by dropping work.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinSet;

use crate::backend::DOWNLOAD;

pub const CHUNK: usize = 256 << 10;
const MESSAGE: [u8; 64] = [b'e'; 64];
const LENGTH: Duration = Duration::from_millis(200);

pub struct Done {
    pub count: f64,
    pub seconds: f64,
}

pub fn runtime() -> Runtime {
    Builder::new_current_thread().enable_io().build().unwrap()
}

/// Each client is told when to stop, and returns how much it did.
fn side_by_side<Work: Future<Output = usize> + Send + 'static>(clients: usize, work: impl Fn(Instant) -> Work) -> Done {
    let start = Instant::now();
    let counts =
        runtime().block_on(async { JoinSet::from_iter((0..clients).map(|_| work(start + LENGTH))).join_all().await });
    Done { count: counts.iter().sum::<usize>() as f64, seconds: start.elapsed().as_secs_f64() }
}

/// Counts bytes.
pub fn downloads(address: SocketAddr) -> Done {
    side_by_side(4, |end| async move {
        let mut stream = tokio::net::TcpStream::connect(address).await.unwrap();
        stream.write_all(&[DOWNLOAD]).await.unwrap();
        let (mut buffer, mut count) = (vec![0; CHUNK], 0);
        while Instant::now() < end {
            count += stream.read_exact(&mut buffer).await.unwrap();
        }
        count
    })
}

/// Counts connections that have carried a message each way.
pub fn connections(address: SocketAddr) -> Done {
    side_by_side(32, |end| async move {
        let mut count = 0;
        while Instant::now() < end {
            let mut stream = tokio::net::TcpStream::connect(address).await.unwrap();
            stream.write_all(&MESSAGE).await.unwrap();
            stream.read_exact(&mut [0; MESSAGE.len()]).await.unwrap();
            count += 1;
        }
        count
    })
}

/// One message at a time on one connection. The times are sorted.
pub fn round_trips(address: SocketAddr) -> Vec<Duration> {
    let (mut stream, end, mut times) = (used_once(address), Instant::now() + LENGTH, Vec::new());
    while Instant::now() < end {
        let start = Instant::now();
        exchange(&mut stream);
        times.push(start.elapsed());
    }
    times.sort();
    times
}

pub fn used_once(address: SocketAddr) -> TcpStream {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_nodelay(true).unwrap();
    exchange(&mut stream);
    stream
}

fn exchange(stream: &mut TcpStream) {
    let mut echo = [0; MESSAGE.len()];
    stream.write_all(&MESSAGE).and_then(|()| stream.read_exact(&mut echo)).unwrap();
    assert_eq!(echo, MESSAGE);
}
