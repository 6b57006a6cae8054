//! Networks that have IPv6 alone, with dnsmasq as their router.

use serde_json::json;

use crate::machine::{DISK, MAC};
use crate::site::{ROUTER_6, get, reporting};
use crate::support::sandboxed;

/// The short name needs the search list.
const BY_NAME: &str = "glowplug.base-url=http://mirror:8080 glowplug.ignition=http://mirror:8080/config.ign glowplug.disk=/dev/vda";
const DNS: &str = "--enable-ra --host-record mirror.lab.test,fd00:1::1 -O option6:domain-search,lab.test -O option6:dns-server,[fd00:1::1]";

fn report_script() -> String {
    let addresses = "ip -br address show scope global | awk '{ print $3, $4 }'";
    format!("{}; echo; {addresses}", get("mirror.lab.test:8080/hello"))
}

#[test]
fn with_no_argument_slaac_installs_and_carries_over() {
    sandboxed(|sandbox| {
        let hardware = format!("-m 768 {DISK} {}", sandbox.plug_in(&[ROUTER_6]));
        let _dnsmasq = sandbox.start_dnsmasq(&format!("{DNS} -F fd00:1::,ra-only"));
        let _mirror = sandbox.serve_stand_in(&reporting(&report_script()));
        let address = "fd00:1::5054:ff:feaa:bb01/64";
        let console = sandbox.boot_installer(&hardware, BY_NAME).installs();
        assert!(
            console.contains(&format!("eth0: address {address}, gateway fe80::")),
            "{console}"
        );
        let report = sandbox.power_on(&hardware).expect("]: REPORT ");
        assert!(report.starts_with(&format!("hello {address}")), "{report}");
    });
}

#[test]
fn dhcpv6_gives_settings_or_a_lease_that_the_installed_system_keeps() {
    sandboxed(|sandbox| {
        let hardware = format!("-m 768 {DISK} {},addr=5", sandbox.plug_in(&[ROUTER_6]));
        let mut config = reporting(&format!("cat /etc/fetched; echo; {}", report_script()));
        let fetched = json!({"path": "/etc/fetched", "contents": {"source": "http://[fd00:1::1]:8080/hello"}});
        config["storage"]["files"]
            .as_array_mut()
            .unwrap()
            .push(fetched);
        let _mirror = sandbox.serve_stand_in(&config);

        // Only DHCPv6 can name a time server.
        let stateless = sandbox.start_dnsmasq(&format!(
            "{DNS} -F fd00:1::,ra-stateless -O option6:ntp-server,[fd00:1::7b]"
        ));
        let mut machine =
            sandbox.boot_installer(&hardware, &format!("{BY_NAME} ip=auto6 glowplug.dry-run"));
        machine.expect("cannot get the time from fd00:1::7b");
        machine.expect("Image:      http://mirror:8080/");
        drop((machine, stateless));

        let _dnsmasq = sandbox.start_dnsmasq(&format!("{DNS} -F fd00:1::100,fd00:1::ffff,64,1h"));
        let mut machine = sandbox.boot_installer(&hardware, &format!("{BY_NAME} ip=ens5:auto6"));
        let leased = machine.expect("eth0: address ");
        let (address, _) = leased.split_once("/128, gateway fe80::").unwrap();
        assert!(
            sandbox
                .read("leases")
                .contains(&format!("{address} * 00:03:00:01:{MAC}"))
        );
        machine.expect(&format!("released the lease of {address}"));
        machine.goes_off();
        assert!(!sandbox.read("leases").contains(address));
        let report = sandbox.power_on(&hardware).expect("]: REPORT ");
        assert!(
            report.starts_with("hello hello ") && report.contains(&format!("{address}/128")),
            "{report}"
        );
    });
}
