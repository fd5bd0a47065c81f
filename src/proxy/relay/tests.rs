//! A relay between real sockets. The servers are stand-ins, as a real one cannot be made to fail at a chosen byte.

mod in_a_namespace {
    use std::fs::File;
    use std::io::{BufRead, BufReader, Write, read_to_string};
    use std::net::SocketAddr;
    use std::thread;
    use std::time::Duration;

    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::{TcpListener, TcpSocket, TcpStream};
    use tokio::sync::watch;
    use tokio::time::{sleep, timeout};

    use crate::net::sandbox::{self, PATIENCE};
    use crate::proxy::relay::{Relay, Report};
    use crate::proxy::servers::Found;
    use crate::proxy::{Health, Server, Source, View};

    const PROXY: &str = "127.0.0.1:7445";

    fn address(number: usize) -> SocketAddr {
        ([127, 0, 0, 1], 6000 + number as u16).into()
    }

    async fn soon<T>(work: impl Future<Output = T>) -> T {
        timeout(PATIENCE, work).await.expect("it took too long")
    }

    /// Server 0 is the local one.
    struct Harness {
        relay: Relay,
        found: watch::Sender<Found>,
    }

    impl Harness {
        async fn start(healths: &[Health], limit: usize) -> Self {
            sandbox::enter();
            let found = watch::Sender::default();
            let harness = Self { relay: Relay::start(PROXY.parse().unwrap(), limit, View::of(&found)).unwrap(), found };
            harness.set_health(healths).await;
            harness
        }

        async fn set_health(&self, healths: &[Health]) {
            let server = |(number, &health)| Server {
                address: address(number),
                local: number == 0,
                source: Source::Cluster,
                health,
                why: String::new(),
            };
            self.found.send_modify(|found| found.servers = healths.iter().enumerate().map(server).collect());
            tokio::task::yield_now().await;
            self.until(|report| report.error.is_none()).await;
        }

        async fn until(&self, is_so: impl Fn(&Report) -> bool) -> Report {
            soon(async {
                loop {
                    match self.relay.handle().report().await.unwrap() {
                        report if is_so(&report) => return report,
                        _ => sleep(Duration::from_millis(5)).await,
                    }
                }
            })
            .await
        }
    }

    /// The kernel lists the listeners before all connections.
    fn proxy_listeners() -> usize {
        let sockets = BufReader::new(File::open("/proc/thread-self/net/tcp").unwrap()).lines().take(8);
        sockets.filter(|line| line.as_ref().unwrap().contains(&format!(":{:04X} 00000000:0000 0A", 7445))).count()
    }

    async fn listen(number: usize) -> TcpListener {
        TcpListener::bind(address(number)).await.unwrap()
    }

    async fn greet() -> TcpStream {
        let mut client = TcpStream::connect(PROXY).await.unwrap();
        client.write_all(b"hello").await.unwrap();
        client
    }

    async fn greeted(listener: &TcpListener) -> TcpStream {
        let mut server = soon(listener.accept()).await.unwrap().0;
        expect(&mut server, b"hello").await;
        server
    }

    async fn expect(stream: &mut TcpStream, bytes: &[u8]) {
        let mut read = vec![0; bytes.len()];
        soon(stream.read_exact(&mut read)).await.unwrap();
        assert!(read == bytes);
    }

    async fn pass(from: &mut TcpStream, to: &mut TcpStream) {
        from.write_all(b"more").await.unwrap();
        expect(to, b"more").await;
    }

    async fn established(listener: &TcpListener) -> (TcpStream, TcpStream) {
        let (mut client, mut server) = (greet().await, greeted(listener).await);
        pass(&mut server, &mut client).await;
        (client, server)
    }

    async fn expect_reset(stream: &mut TcpStream) {
        assert_eq!(soon(stream.read(&mut [0])).await.unwrap_err().kind(), std::io::ErrorKind::ConnectionReset);
    }

    /// A new connection is reset, which may come before `connect` returns.
    async fn expect_rejection() {
        match TcpStream::connect(PROXY).await {
            Ok(mut client) => expect_reset(&mut client).await,
            Err(error) => assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset),
        }
    }

    #[tokio::test]
    #[ignore = "needs a network namespace: tests/run runs it"]
    async fn every_byte_and_each_end_arrives_whatever_the_sizes() {
        let harness = Harness::start(&[Health::Ready], 9).await;
        let listener = listen(0).await;
        for length in [1, 4095, 4096, 4097, 262_144, 9_000_001] {
            let bytes: Vec<u8> = (0..length).map(|index| (index % 251) as u8).collect();
            let mut client = TcpStream::connect(PROXY).await.unwrap();
            let mut server = soon(listener.accept()).await.unwrap().0;
            // The answer begins only after the request's end, so it crosses a half-closed connection.
            for _ in 0..2 {
                let mut read = Vec::new();
                let send = async { client.write_all(&bytes).await.and(client.shutdown().await) };
                soon(async { tokio::try_join!(send, server.read_to_end(&mut read)) }).await.unwrap();
                assert!(read == bytes, "{length} bytes were sent and {} came", read.len());
                std::mem::swap(&mut client, &mut server);
            }
            harness.until(|report| report.connections.is_empty()).await;
        }
    }

    #[tokio::test]
    #[ignore = "needs a network namespace: tests/run runs it"]
    async fn large_transfers_do_not_mix_though_some_clients_break_off() {
        const LENGTH: usize = 12 << 20;
        let _harness = Harness::start(&[Health::Ready], 9).await;
        let (listener, mut transfers) = (listen(0).await, tokio::task::JoinSet::new());
        for letter in 1..=6 {
            let (mut client, mut server) = established(&listener).await;
            tokio::spawn(async move { server.write_all(&vec![letter; LENGTH]).await });
            let wanted = if letter % 2 == 0 { LENGTH } else { usize::from(letter) << 20 };
            transfers.spawn(async move { expect(&mut client, &vec![letter; wanted]).await });
        }
        transfers.join_all().await;
    }

    #[tokio::test]
    #[ignore = "needs a network namespace: tests/run runs it"]
    async fn the_local_server_comes_first_and_the_other_ready_ones_take_turns() {
        let harness = Harness::start(&[Health::Ready, Health::Ready, Health::Ready, Health::Unready], 99).await;
        let _listeners = [listen(0).await, listen(1).await, listen(2).await, listen(3).await];
        let _first = [greet().await, greet().await, greet().await];
        harness.until(|report| report.counters.accepted == 3).await;
        harness.set_health(&[Health::ShuttingDown, Health::Ready, Health::Ready, Health::Unready]).await;
        let _then = [greet().await, greet().await, greet().await, greet().await];
        let report = harness.until(|report| report.counters.accepted == 7).await;
        assert_eq!(Vec::from_iter(report.connections), [(address(0), 3), (address(1), 2), (address(2), 2)]);
    }

    #[tokio::test]
    #[ignore = "needs a network namespace: tests/run runs it"]
    async fn a_client_notices_no_server_that_fails_before_it_has_answered() {
        let healths = [Health::Ready, Health::Unsure, Health::Unready, Health::Unchecked, Health::Dead];
        let harness = Harness::start(&healths, 9).await;
        // The first refuses. The second has a full queue, and so ignores the dial.
        let full = TcpSocket::new_v4().unwrap();
        full.bind(address(1)).unwrap();
        let _full = (full.listen(0).unwrap(), TcpStream::connect(address(1)).await.unwrap());
        let [closing, resetting, working] = [listen(2).await, listen(3).await, listen(4).await];

        let mut client = greet().await;
        drop(greeted(&closing).await);
        socket2::SockRef::from(&greeted(&resetting).await).set_linger(Some(Duration::ZERO)).unwrap();
        let mut server = greeted(&working).await;
        pass(&mut server, &mut client).await;
        pass(&mut client, &mut server).await;
        assert_eq!(harness.until(|_| true).await.counters.retries, 4);
    }

    #[tokio::test]
    #[ignore = "needs a network namespace: tests/run runs it"]
    async fn a_client_is_reset_when_no_server_is_left_or_its_own_breaks_off() {
        let harness = Harness::start(&[Health::Ready, Health::Ready], 9).await;
        expect_rejection().await;
        let (mut client, server) = established(&listen(0).await).await;
        let _other = listen(1).await;
        socket2::SockRef::from(&server).set_linger(Some(Duration::ZERO)).unwrap();
        drop(server);
        expect_reset(&mut client).await;
        assert_eq!(harness.until(|report| report.connections.is_empty()).await.counters.failed, 1);
    }

    #[tokio::test]
    #[ignore = "needs a network namespace: tests/run runs it"]
    async fn a_dead_server_loses_its_connections_only_if_another_answers() {
        let harness = Harness::start(&[Health::Ready, Health::Ready], 9).await;
        let [local, other] = [listen(0).await, listen(1).await];
        let (mut watcher, mut server) = established(&local).await;
        let (mut new_client, _unanswered) = (greet().await, greeted(&local).await);

        harness.set_health(&[Health::Dead, Health::Dead]).await;
        pass(&mut server, &mut watcher).await;
        harness.set_health(&[Health::Unreachable, Health::Ready]).await;
        let mut other_server = greeted(&other).await;
        pass(&mut other_server, &mut new_client).await;
        pass(&mut server, &mut watcher).await;
        harness.set_health(&[Health::Dead, Health::Ready]).await;
        expect_reset(&mut watcher).await;
        pass(&mut other_server, &mut new_client).await;
    }

    #[tokio::test]
    #[ignore = "needs a network namespace: tests/run runs it"]
    async fn connections_beyond_the_limit_are_reset_and_the_rest_go_on() {
        let harness = Harness::start(&[Health::Ready], 2).await;
        let listener = listen(0).await;
        let (first, (mut client, mut server)) = (established(&listener).await, established(&listener).await);
        expect_rejection().await;
        pass(&mut client, &mut server).await;
        drop(first);
        let report = harness.until(|report| report.connections[&address(0)] == 1).await;
        assert_eq!(report.counters.rejected, 1);
        established(&listener).await;
    }

    #[tokio::test]
    #[ignore = "needs a network namespace: tests/run runs it"]
    async fn a_stop_ends_though_a_watch_never_does() {
        let harness = Harness::start(&[Health::Ready], 9).await;
        let (mut client, _server) = established(&listen(0).await).await;
        soon(harness.relay.stop()).await;
        assert_eq!(soon(client.read(&mut [0])).await.unwrap(), 0);
        sandbox::wait_until("the port is closed", || std::net::TcpStream::connect(PROXY).is_err());
    }

    #[tokio::test]
    #[ignore = "needs a network namespace: tests/run runs it"]
    async fn a_stop_waits_for_a_slow_servers_first_answer() {
        let harness = Harness::start(&[Health::Ready], 9).await;
        let listener = listen(0).await;
        let (mut client, mut server) = (greet().await, greeted(&listener).await);
        let answer_slowly = async {
            tokio::time::sleep(Duration::from_millis(700)).await;
            pass(&mut server, &mut client).await;
        };
        tokio::join!(soon(harness.relay.stop()), answer_slowly);
    }

    /// The clients have threads of their own, so that some of them are always arriving.
    #[tokio::test]
    #[ignore = "needs a network namespace: tests/run runs it"]
    async fn no_client_is_reset_when_the_older_of_two_relays_stops() {
        let mut harness = Harness::start(&[Health::Ready], 99).await;
        let server = std::net::TcpListener::bind(address(0)).unwrap();
        thread::spawn(move || server.incoming().for_each(|client| drop(client.unwrap().write_all(b"hello"))));
        let (calling, ended) = watch::channel(());
        let clients = [(); 4].map(|()| {
            let ended = ended.clone();
            thread::spawn(move || {
                while ended.has_changed().is_ok() {
                    assert_eq!(read_to_string(std::net::TcpStream::connect(PROXY).unwrap()).unwrap(), "hello");
                }
            })
        });
        for _ in 0..20 {
            let newer = Relay::start(PROXY.parse().unwrap(), 99, View::of(&harness.found)).unwrap();
            let older = std::mem::replace(&mut harness.relay, newer);
            harness.until(|report| report.counters.accepted > 0).await;
            soon(older.stop()).await;
            sandbox::wait_until("the older listener has closed", || proxy_listeners() == 1);
        }
        drop(calling);
        assert!(clients.into_iter().all(|client| client.join().is_ok()));
    }
}
