//! Has Flatcar's own network units ask DHCP by MAC address, both in the real root and in the first
//! boot's initramfs. The initramfs keeps its lease when it ends, so the two must agree.

use base64::prelude::*;

use crate::net::client_id::NETWORKD_SETTINGS;

const DROP_IN: &str = "10-glowplug.conf";
const DEFAULT_UNIT: &str = "zz-default";
/// The unit that systemd generates for an `ip=` argument that names no port.
const GENERATED_DEFAULT_UNIT: &str = "71-default";
/// systemd-tmpfiles reads more configuration from this credential.
const CREDENTIAL: &str = "tmpfiles.extra";

/// Returns the path and text of a drop-in for each unit that may match a port by default.
pub fn drop_ins() -> [(String, String); 3] {
    [DEFAULT_UNIT, "yy-vmware", GENERATED_DEFAULT_UNIT].map(|unit| {
        let path = format!("/etc/systemd/network/{unit}.network.d/{DROP_IN}");
        (path, NETWORKD_SETTINGS.to_owned())
    })
}

/// Returns a kernel argument that has systemd 254 and later write the same drop-in in the
/// initramfs, which the installer cannot reach otherwise. `arguments` are the first boot's other
/// arguments. Returns `None` if they set that credential themselves.
pub fn first_boot_argument(arguments: &[String]) -> Option<String> {
    let line = arguments.join(" ");
    (!line.contains(CREDENTIAL)).then(|| {
        let encoded = BASE64_STANDARD.encode(tmpfiles_lines(&line));
        format!("systemd.set_credential_binary={CREDENTIAL}:{encoded}")
    })
}

fn tmpfiles_lines(command_line: &str) -> String {
    let settings = NETWORKD_SETTINGS.replace('\n', "\\n");
    let folder = format!("{DEFAULT_UNIT}.network.d");
    let links = generated_units(command_line)
        .into_iter()
        .map(|unit| format!("L /run/systemd/network/{unit}.network.d - - - - {folder}\n"));
    let file = format!("f /run/systemd/network/{folder}/{DROP_IN} - - - - {settings}\n");
    file + &links.collect::<String>()
}

/// Names the units that are generated for the `ip=` arguments without a fixed address. Flatcar's
/// own script numbers its units down from 99, and systemd's generator names them after the port.
fn generated_units(command_line: &str) -> Vec<String> {
    let values = command_line
        .split(' ')
        .filter_map(|argument| argument.strip_prefix("ip="));
    let is_automatic = |field: &&str| field.starts_with("dhcp") || ["on", "any"].contains(field);
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "._-".contains(letter);
    let mut units = Vec::new();
    for (number, value) in (0..=99).rev().zip(values) {
        let fields: Vec<_> = value.split(':').collect();
        let port = match fields.iter().position(is_automatic) {
            Some(0) => "",
            Some(method) => fields[method - 1],
            None => continue,
        };
        units.push(format!("10-dracut-cmdline-{number}"));
        match port {
            "" => units.push(GENERATED_DEFAULT_UNIT.to_owned()),
            _ => units.extend(port.chars().all(is_plain).then(|| format!("70-{port}"))),
        }
    }
    units
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_ip_argument_that_asks_dhcp_gets_the_drop_in_under_both_names() {
        let line =
            "quiet ip=any ip=10.0.0.5:::255.0.0.0::eno1:none ip=bond0:dhcp:1500:02:00:00:00:00:01";
        assert_eq!(
            generated_units(line).join(" "),
            "10-dracut-cmdline-99 71-default 10-dracut-cmdline-97 70-bond0"
        );
    }

    #[test]
    fn a_credential_of_the_users_is_not_displaced() {
        let users = ["systemd.set_credential=tmpfiles.extra:x".to_owned()];
        assert_eq!(first_boot_argument(&users), None);
    }
}
