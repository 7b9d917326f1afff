//! Ascend rank tables.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, from_str, json};
use shardwright_config_io::{Error, RankDevice, RankServer, RankTable};
use shardwright_topology::Rank;

use crate::assert_refused;

const STORED: &str = include_str!("../samples/rank-table-v1.json");

fn parse(text: &str) -> Result<RankTable, Error> {
    RankTable::parse(text, "ranks.json")
}

fn listing(servers: [(&str, [u32; 2]); 2]) -> String {
    let list = servers.map(|(id, ranks)| {
        json!({"server_id": id,
            "device": ranks.map(|rank| json!({"device_id": rank.to_string(), "rank_id": rank.to_string()}))})
    });
    json!({"status": "completed", "version": "1.0", "server_count": "2", "server_list": list})
        .to_string()
}

#[test]
fn interleaved_servers_can_be_read_but_not_run() {
    let text = listing([("a", [0, 2]), ("b", [1, 3])]);
    let table = parse(&text).unwrap();
    assert_eq!(
        table,
        parse(&listing([("b", [3, 1]), ("a", [2, 0])])).unwrap()
    );
    let devices = table.servers().iter().flat_map(|server| &server.devices);
    assert!(devices.map(|device| device.rank.0).eq([0, 2, 1, 3]));
    assert_eq!(
        [0, 1, 2, 3, 4].map(|rank| table.server_of(Rank(rank))),
        [Some(0), Some(1), Some(0), Some(1), None]
    );
    assert_refused(
        table.server_ends(),
        "rank 1 of \"b\" lies between ranks of \"a\"",
    );
    assert_refused(table.to_json(), "servers interleave");
    assert_refused(
        parse(&text.replace("1.0", "2.0")),
        "version \"2.0\" is not supported; 1.0 and 1.2 are",
    );
    assert_refused(
        parse(&text.replace("completed", "initializing")),
        "status is \"initializing\"",
    );
}

#[test]
fn a_stored_table_opens_and_is_written_the_same() {
    let table = parse(STORED).unwrap();
    assert_eq!(
        (
            table.server_ends().unwrap(),
            table.servers()[1].super_pod.as_deref()
        ),
        (vec![2, 4], Some("0"))
    );
    assert_eq!(
        from_str::<Value>(&table.to_json().unwrap()).unwrap(),
        from_str::<Value>(STORED).unwrap()
    );
}

#[test]
fn other_spellings_give_the_same_table() {
    let plain = STORED
        .replace("\"16667\"", "16667.0")
        .replace("\"1.2\"", "1.2")
        .replace("\"0\"", "0");
    let noted = STORED.replace(
        "\"status\"",
        "\"note\": NaN, \"group_count\": null, \"status\"",
    );
    for text in [
        format!("\u{feff}{}", STORED.replace('\n', "\r\n")),
        plain,
        noted,
    ] {
        assert_eq!(parse(&text).unwrap(), parse(STORED).unwrap());
    }
}

#[test]
fn unsound_tables_are_refused_with_the_cause() {
    for (from, to, cause) in [
        (
            "\"rank_id\": \"3\"",
            "\"rank_id\": \"1\"",
            "rank 1 is listed twice",
        ),
        (
            "\"rank_id\": \"3\"",
            "\"rank_id\": \"4\"",
            "has rank 4, but 4 devices make ranks 0 to 3",
        ),
        (
            "\"rank_id\": \"3\"",
            "\"rank_id\": \"-1\"",
            "in server_list[1].device[1], rank_id is \"-1\"",
        ),
        (
            "\"device_id\": \"1\"",
            "\"device_id\": \"0\"",
            "lists device 0 twice",
        ),
        (
            "\"server_count\": \"2\"",
            "\"server_count\": \"3\"",
            "server_count is 3, but server_list has 2",
        ),
        (
            "\"b\",",
            "\"c\",",
            "names server \"b\", which server_list lacks",
        ),
        ("192.0.2.4", "192.0.2", "no IP address"),
        ("16667", "70000", "below 65536"),
    ] {
        assert_refused(parse(&STORED.replace(from, to)), cause);
    }
    assert_refused(
        parse(&listing([("a", [0, 1]), ("a", [2, 3])])),
        "server \"a\" is listed twice",
    );
    assert_refused(
        parse(&listing([("a", [0, 1]), ("b", [2, 3])]))
            .unwrap()
            .to_json(),
        "rank 0 has no device_ip",
    );
    assert_refused(RankTable::new(vec![]), "empty");
    assert_refused(
        RankTable::new(vec![RankServer::new("a", vec![])]),
        "has no device",
    );
}

/// Three servers of one device each, in two super-pods.
fn with_fail_over() -> Value {
    let server = |rank: u32| {
        json!({"server_id": format!("s{rank}"), "device": [{
            "device_id": "0", "rank_id": rank.to_string(), "super_device_id": (rank % 2).to_string(),
            "device_ip": format!("192.0.2.{rank},198.51.100.{rank}"), "device_port": "16666",
            "backup_device_ip": format!("192.0.2.{}", rank ^ 1), "backup_device_port": "16667", "host_port": "16668",
        }]})
    };
    json!({
        "status": "completed", "version": "1.2", "server_count": "3", "server_list": [server(0), server(1), server(2)],
        "super_pod_list": [pod("a", &[0, 1]), pod("b", &[2])],
    })
}

fn pod(id: &str, servers: &[u32]) -> Value {
    let list: Value = servers
        .iter()
        .map(|server| json!({"server_id": format!("s{server}")}))
        .collect();
    json!({"super_pod_id": id, "server_list": list})
}

#[test]
fn several_addresses_and_fail_over_fields_are_written_back() {
    let written = parse(&with_fail_over().to_string())
        .unwrap()
        .to_json()
        .unwrap();
    assert_eq!(from_str::<Value>(&written).unwrap(), with_fail_over());
}

#[test]
fn what_hccl_refuses_is_refused_and_never_written() {
    for (pointer, value, cause) in [
        (
            "/server_list/2/device/0/device_ip",
            json!("198.51.100.0"),
            "198.51.100.0 is repeated, for ranks 0 and 2",
        ),
        (
            "/server_list/1/device/0/device_ip",
            json!("2001:db8::1"),
            "IPv4 and IPv6 are mixed",
        ),
        (
            "/server_list/1/device/0/super_device_id",
            json!(""),
            "rank 1 is in a super-pod and has no super_device_id",
        ),
        (
            "/server_list/1/device/0/super_device_id",
            json!("0"),
            "super_device_id 0 is repeated in super-pod \"a\"",
        ),
        (
            "/super_pod_list",
            json!([pod("a", &[0, 1])]),
            "server \"s2\" is in no super-pod",
        ),
    ] {
        let mut text = with_fail_over();
        *text.pointer_mut(pointer).unwrap() = value;
        let table = parse(&text.to_string()).unwrap();
        assert_refused(table.check(), cause);
        assert_refused(table.to_json(), cause);
    }
    let mut text = with_fail_over();
    text["super_pod_list"] = json!([pod("a", &[0, 2]), pod("b", &[1])]);
    text["server_list"][2]["device"][0]["super_device_id"] = json!("2");
    assert_refused(
        parse(&text.to_string()).unwrap().check(),
        "super-pods interleave: rank 2",
    );
}

#[test]
fn the_older_template_gives_the_same_table() {
    let instance = |rank: u32| {
        let server = ["a", "b"][rank as usize / 2];
        json!({"rank_id": rank.to_string(), "server_id": server, "devices": [{"device_id": rank.to_string()}]})
    };
    let group = json!({"instance_count": "4", "instance_list": ([2, 0, 3, 1].map(instance))});
    let text =
        json!({"status": "completed", "group_count": "1", "group_list": [group]}).to_string();
    assert_eq!(
        parse(&text).unwrap(),
        parse(&listing([("a", [0, 1]), ("b", [2, 3])])).unwrap()
    );
    assert_refused(
        parse(&text.replace("\"4\"", "\"5\"")),
        "instance_count is 5, but instance_list has 4",
    );
    assert_refused(
        parse(&text.replace("rank_id", "pod_name")),
        "instance_list[0], rank_id is missing",
    );
}

#[test]
fn a_table_of_prefill_and_decode_devices_is_named_as_such() {
    let text = json!({"version": "1.2", "status": "completed", "prefill_device_list": [], "decode_device_list": []});
    assert_refused(parse(&text.to_string()), "vllm-ascend's table");
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(22), failure_persistence: None, ..Config::default() })]

    #[test]
    fn written_tables_read_back(sizes in prop::collection::vec(1..9u32, 1..5), suffix in "[\"\\\\é<a]{0,9}") {
        let (mut servers, mut ends) = (Vec::new(), vec![0]);
        for size in sizes {
            let first = ends[ends.len() - 1];
            let mut devices: Vec<_> = (0..size).map(|index| RankDevice::new(Rank(first + index), 7 - index)).collect();
            devices.iter_mut().for_each(|device| device.ip = Some([192, 0, 2, device.rank.0 as u8].into()));
            servers.insert(0, RankServer::new(format!("{first}{suffix}"), devices));
            ends.push(first + size);
        }
        let table = RankTable::new(servers).unwrap();
        prop_assert_eq!(table.server_ends().unwrap(), ends[1..].iter().map(|&end| u64::from(end)).collect::<Vec<_>>());
        prop_assert_eq!(parse(&table.to_json().unwrap()).unwrap(), table);
    }
}

#[test]
fn a_group_is_cut_where_its_members_change_servers() {
    use shardwright_comm_groups::Family;
    use shardwright_config_io::Links;
    let table = |servers: &[&[u32]]| {
        let devices = |ranks: &[u32]| {
            ranks
                .iter()
                .map(|&rank| RankDevice::new(Rank(rank), rank))
                .collect()
        };
        let servers = servers
            .iter()
            .map(|ranks| RankServer::new(format!("s{}", ranks[0]), devices(ranks)));
        RankTable::new(servers.collect()).unwrap()
    };
    let every_other = |world| {
        Family::strided(world, 2, world / 2, 2)
            .unwrap()
            .get(0)
            .unwrap()
    };
    let unequal = table(&[&[0, 1, 2, 3, 4], &[5], &[6, 7]]);
    let links = Links::of_table(&unequal, None).unwrap();
    assert_eq!(links.server_ends(every_other(8)).unwrap(), [3, 4]);
    assert_eq!(links.crossed_by(every_other(8)).unwrap().level(), 1);
    assert_eq!(links.crossed_by(every_other(6)).unwrap().level(), 0);
    assert_eq!(links.crossed_by(every_other(10)), None);
    assert_refused(
        links.server_ends(every_other(10)),
        "holds rank 8, but the job has 8",
    );

    let interleaved = table(&[&[0, 2], &[1, 3]]);
    let links = Links::of_table(&interleaved, None).unwrap();
    assert_refused(links.server_ends(every_other(4)), "servers interleave");
}
