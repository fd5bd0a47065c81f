use super::*;

const VIP: IpAddr = host(100);
const PORT: u16 = 7446;

const fn host(number: u8) -> IpAddr {
    IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, number))
}

/// A connection from this port of one client to the address with this host number.
pub fn connection(server: u8, port: u16) -> Connection {
    Connection::new((host(server), 443).into(), ([198, 51, 100, 7], port).into())
}

fn connections(ports: RangeInclusive<u16>) -> Vec<Connection> {
    ports.map(|port| connection(100, port)).collect()
}

/// Three nodes, of which node 0 holds the VIP and has connections from ports 1 to 100.
struct Cluster {
    nodes: [Tracker; 3],
    woken: [Vec<Connection>; 3],
    cut_off: Option<usize>,
    now: BootTime,
}

impl Cluster {
    fn new() -> Self {
        let (nodes, woken, cut_off, now) = Default::default();
        let mut cluster = Self { nodes, woken, cut_off, now };
        for (number, node) in cluster.nodes.iter_mut().enumerate() {
            node.set_peers(
                &Vec::from_iter((0..3).filter(|peer| *peer != number as u8).map(host)),
                &(PORT..=PORT),
                || 7,
            );
        }
        cluster.tell(0, &[Event::Taken, Event::Announced]);
        cluster.nodes[0].set_connections(connections(1..=100));
        cluster.run(Duration::from_secs(10));
        cluster
    }

    fn tell(&mut self, node: usize, events: &[Event]) {
        events.iter().for_each(|event| self.nodes[node].address_changed(self.now, VIP, *event));
        self.run(Duration::ZERO);
    }

    /// Datagrams arrive at once.
    fn run(&mut self, duration: Duration) {
        let end = self.now + duration;
        loop {
            while (0..3).filter(|node| self.advance(*node)).count() > 0 {}
            if self.now == end {
                return;
            }
            self.now = self.nodes.iter().filter_map(Tracker::deadline).fold(end, BootTime::min);
        }
    }

    fn advance(&mut self, node: usize) -> bool {
        let mut actions = Vec::new();
        self.nodes[node].advance(self.now, &mut actions);
        actions.into_iter().map(|action| self.act(node, action)).count() > 0
    }

    fn act(&mut self, node: usize, action: Action) {
        match action {
            Action::Send(to, datagram) => {
                let (to, mut actions) = ((0..3).position(|number| host(number) == to.ip()).unwrap(), Vec::new());
                if self.cut_off.is_none_or(|cut_off| ![node, to].contains(&cut_off)) {
                    self.nodes[to].receive(self.now, (host(node as u8), PORT).into(), datagram, 1000, &mut actions);
                }
                actions.into_iter().for_each(|action| self.act(to, action));
            }
            Action::Wake(connections) => self.woken[node].extend(connections),
            Action::StopWaking(_) => {}
        }
    }
}

#[test]
fn after_a_failure_the_new_holder_wakes_the_open_connections_to_the_address_that_it_announced() {
    let mut cluster = Cluster::new();
    cluster.nodes[0].address_changed(cluster.now, host(101), Event::Taken);
    cluster.nodes[0].set_connections([connections(50..=150), vec![connection(101, 1)]].concat());
    cluster.run(Duration::ZERO);
    cluster.cut_off = Some(0);
    cluster.tell(1, &[Event::Taken]);
    cluster.run(Duration::from_secs(60));
    assert_eq!(cluster.woken, [[]; 3]);
    cluster.tell(1, &[Event::Announced]);
    assert_eq!(cluster.woken, [vec![], connections(50..=150), vec![]]);
}

#[test]
fn in_a_planned_move_only_the_new_holder_wakes_them_and_it_gets_the_newest_too() {
    let mut cluster = Cluster::new();
    cluster.tell(0, &[Event::Released]);
    cluster.tell(1, &[Event::Taken, Event::Announced]);
    cluster.tell(0, &[Event::Departed]);
    cluster.nodes[0].set_connections(connections(90..=200));
    cluster.run(Duration::ZERO);
    assert!(cluster.nodes[0].has_handed_over());
    cluster.run(2 * WAKES_FOR);
    assert_eq!(cluster.woken, [vec![], connections(1..=200), vec![]]);
    assert_eq!(cluster.nodes.each_ref().map(Tracker::replicated_count), [0; 3]);
}

#[test]
fn the_old_holder_wakes_them_if_the_new_one_does_not_say_that_it_does() {
    for is_alone in [false, true] {
        let mut cluster = Cluster::new();
        (cluster.cut_off, cluster.nodes[0].is_alone) = (Some(0), is_alone);
        cluster.tell(0, &[Event::Released, Event::Departed]);
        assert!(cluster.woken[0].is_empty() && !cluster.nodes[0].has_handed_over());
        cluster.run(WAITS_FOR_SUCCESSOR);
        assert!(cluster.nodes[0].has_handed_over());
        assert_eq!(cluster.woken[0], if is_alone { vec![] } else { connections(1..=100) });
    }
}

#[test]
fn a_node_that_takes_the_address_back_wakes_only_the_clients_whose_sockets_it_closed() {
    let mut cluster = Cluster::new();
    cluster.tell(0, &[Event::Released, Event::Taken, Event::Announced]);
    assert_eq!(cluster.woken, [[]; 3]);

    cluster.nodes[0].is_alone = true;
    cluster.tell(0, &[Event::Released, Event::Departed]);
    cluster.nodes[0].set_connections(Vec::new());
    cluster.run(Duration::from_secs(10));
    cluster.tell(0, &[Event::Taken, Event::Announced]);
    assert_eq!(cluster.woken, [connections(1..=100), vec![], vec![]]);
}

#[test]
fn a_list_alone_wakes_nobody() {
    let update = |stream, connections: Vec<_>| {
        Datagram::Update(Position { stream, sequence: 0 }, connections.into_iter().map(Change::Opened).collect())
    };
    let mut cluster = Cluster::new();
    // Neither a holder that has had the address for a while nor a standby acts on it.
    cluster.act(2, Action::Send((host(0), PORT).into(), update(1, connections(1..=9))));
    cluster.act(2, Action::Send((host(1), PORT).into(), update(1, connections(1..=9))));
    cluster.tell(1, &[Event::Kept]);
    assert_eq!(cluster.woken, [[]; 3]);

    // A new holder takes lists only from its peers, only for its own address, and only with clients that are hosts.
    let mut cluster = Cluster::new();
    cluster.tell(1, &[Event::Taken, Event::Announced]);
    cluster.woken[1].clear();
    let to_client = |client: &str| Connection { client: client.parse().unwrap(), ..connection(100, 1) };
    let odd =
        ["127.0.0.1:22", "224.0.0.1:22", "255.255.255.255:22", "0.0.0.0:22", "[2001:db8::1]:22", "192.0.2.100:22"];
    cluster.act(2, Action::Send((host(1), PORT).into(), update(2, odd.map(to_client).to_vec())));
    cluster.act(2, Action::Send((host(1), PORT).into(), update(3, vec![connection(101, 1)])));
    cluster.act(66, Action::Send((host(1), PORT).into(), update(4, connections(1..=9))));
    assert_eq!(cluster.woken, [[]; 3]);
}

#[test]
fn a_replica_is_limited_in_size_and_ends_when_its_node_stays_silent() {
    let (mut cluster, mut actions) = (Cluster::new(), Vec::new());
    let changes = connections(1..=9).into_iter().map(Change::Opened).collect();
    let update = Datagram::Update(Position { stream: 1, sequence: 0 }, changes);
    cluster.nodes[1].receive(cluster.now, (host(2), PORT).into(), update, 4, &mut actions);
    assert_eq!((cluster.nodes[1].replicated_count(), cluster.nodes[1].dropped), (104, 5));
    cluster.run(REMEMBERED_FOR);
    assert_eq!(cluster.nodes[1].replicated_count(), 100);
}
