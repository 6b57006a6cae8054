//! `glowplug-server init`, and clusters with no DNS.

use crate::support::{Sandbox, in_folder};

const SHEET: &str = "name,role,mac,domain,ip,bmc
c1,controller,52:54:00:00:00:0a,c1.example.com,192.0.2.11/24,10.9.0.11
w1,worker,52:54:00:00:00:0b,w1.example.com,192.0.2.12/24,10.9.0.12
";

fn init(sandbox: &Sandbox, sheet: impl AsRef<[u8]>) -> crate::support::Ran {
    sandbox.write("rack.csv", sheet);
    sandbox.operate("init --from rack.csv")
}

fn fill_in(sandbox: &Sandbox, file: &str) {
    let file = file.replace("cluster_name:\n", "cluster_name: mercury\n");
    sandbox.write(
        "cluster.yaml",
        file.replace("server_address:\n", "server_address: 192.0.2.1\n"),
    );
}

#[test]
fn every_way_to_save_a_sheet_gives_the_same_file() {
    in_folder(|sandbox| {
        let clean = init(sandbox, SHEET).succeeds().stdout();
        let utf16 = format!("\u{feff}{}", SHEET.replace(',', "\t"));
        let mut sheets = vec![Vec::from_iter(
            utf16.encode_utf16().flat_map(u16::to_le_bytes),
        )];
        sheets.push([b"Baie n\xb04,,\n", SHEET.as_bytes()].concat());
        let texts = [
            format!(
                "\u{feff}sep=;\r\nRack 4, row B;;\r\n;;\r\n{};;;;;\r\n",
                SHEET.replace(',', ";").replace('\n', "\r\n")
            ),
            SHEET.replace(',', " | ").replace('\n', "\r"),
            SHEET
                .to_uppercase()
                .replace("MAC", "\"MAC Address\"")
                .replace("CONTROLLER", "Control plane"),
            SHEET
                .replace("bmc\n", "bmc,notes\n")
                .replace("11\n", "11,\"two\nlines, here\"\n\n# spare\n"),
            SHEET.replace("c1.", "").replace("w1.", ""),
            SHEET.replace("c1.", ""),
            SHEET.replace("/24", "/255.255.255.0"),
            (SHEET.replace("/24", ",255.255.255.0")).replace(",ip,", ",ip,Subnet mask,"),
        ];
        let spellings = [
            "52-54-00-00-00-0A",
            "5254.0000.000a",
            "525400-00000a",
            "'52540000000a",
            "52 54 0 0 0 a",
            "=\"52540000000A\"",
        ];
        let respelt = spellings.map(|mac| SHEET.replace("52:54:00:00:00:0a", mac));
        for sheet in sheets
            .into_iter()
            .chain(texts.into_iter().chain(respelt).map(Vec::from))
        {
            assert_eq!(
                init(sandbox, &sheet).succeeds().stdout(),
                clean,
                "{}",
                sheet.escape_ascii()
            );
        }
        let warning = init(sandbox, SHEET.replace("2.12/", "2.11/"))
            .succeeds()
            .stderr();
        assert!(
            warning.contains("needs more") && warning.contains("192.0.2.11"),
            "{warning}"
        );
        assert_eq!(init(sandbox, SHEET).stderr(), "");
        sandbox.write("cluster.yaml", &clean);
        sandbox
            .operate("check cluster.yaml")
            .refused_for("server_address");
        fill_in(sandbox, &clean);
        assert_eq!(
            sandbox.operate("check cluster.yaml").succeeds().stderr(),
            ""
        );
        for sheet in [
            "Hostname;MAC\nno;525400000001\n1e3;525400000002\n",
            "name,mac,ip\na,525400000001,192.0.2.7\n",
        ] {
            fill_in(sandbox, &init(sandbox, sheet).succeeds().stdout());
            sandbox.operate("check cluster.yaml").succeeds();
        }
    });
}

#[test]
fn a_mistake_in_a_sheet_is_named_with_its_line() {
    in_folder(|sandbox| {
        for (old, new, cause) in [
            (
                "52:54:00:00:00:0b",
                "5.254E+11",
                "line 4: the spreadsheet has turned",
            ),
            (
                "52:54:00:00:00:0b",
                "52:54:00:00:00:0a",
                "line 4: the MAC address 52:54:00:00:00:0a is repeated",
            ),
            ("12/24", "12/33", "line 4: ip: \"33\" is neither"),
            ("worker", "storage", "line 4: the role \"storage\""),
            ("w1,", "\"w1}, {a: b\",", "line 4: name"),
            ("10.9.0.12", "http://10.9.0.12", "unencrypted"),
            (
                "name,role,mac,domain",
                "a,b,c,d",
                "no row names the columns",
            ),
        ] {
            init(sandbox, SHEET.replace("\nw1", "\n\nw1").replace(old, new)).refused_for(cause);
        }
    });
}

#[test]
fn machines_with_no_name_server_get_the_controllers_names() {
    in_folder(|sandbox| {
        let file = init(sandbox, SHEET).succeeds().stdout();
        let lines = file
            .lines()
            .filter(|line| !line.contains("bmc") && !line.starts_with("write_hosts"));
        let for_matchbox = "matchbox_http_endpoint: http://192.0.2.1:8080\nssh_authorized_key: ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIKYN0jacfkgeGNYUn8WJE1xFC92+bEs5qNUCLQod2s73
cfssl: {servers: ['http://192.0.2.1:8888']}\netcd_cfssl: {servers: ['http://192.0.2.1:8889']}";
        let file = lines
            .map(|line| format!("{line}\n"))
            .collect::<String>()
            .replace("server_address:", for_matchbox);
        let count = |more: &str, text: &str| {
            fill_in(sandbox, &(file.clone() + more));
            sandbox.sh(&format!(
                "glowplug render cluster.yaml -o out >&2; grep -rl '{text}' out | wc -l || true"
            ))
        };
        assert_eq!(
            [count("", "/etc/hosts"), count("", "forward \\.")],
            ["2", "0"]
        );
        let with_dns = "network: {name_servers: 192.0.2.1}\n";
        assert_eq!(
            [
                count(with_dns, "/etc/hosts"),
                count(with_dns, "forward \\.")
            ],
            ["0", "1"]
        );
    });
}
