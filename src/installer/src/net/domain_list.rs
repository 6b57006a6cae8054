//! Lists of names in DNS's wire form, as DHCP, DHCPv6 and routers give their search lists.

use glowplug_cluster::kube::names;

/// musl reads no more of resolv.conf's `search` line.
const MAX_LETTERS: usize = 240;
/// A name has no more labels, so more steps mean a loop of pointers.
const MAX_STEPS: usize = 128;

/// The sound names before the first that is cut short.
pub fn parse(bytes: &[u8]) -> Vec<String> {
    let (mut all, mut at) = (Vec::new(), 0);
    while let Some((name, next)) = name_at(bytes, at) {
        all.extend(names::dns_name(&name));
        at = next;
    }
    all
}

/// The name, and where the next one starts.
fn name_at(bytes: &[u8], mut at: usize) -> Option<(String, usize)> {
    let (mut labels, mut next) = (Vec::new(), None);
    for _ in 0..MAX_STEPS {
        match usize::from(*bytes.get(at)?) {
            0 => return Some((labels.join("."), next.unwrap_or(at + 1))),
            len @ 1..64 => {
                labels.push(String::from_utf8_lossy(bytes.get(at + 1..at + 1 + len)?));
                at += 1 + len;
            }
            high @ 0xc0.. => {
                next.get_or_insert(at + 2);
                at = (high & 0x3f) << 8 | usize::from(*bytes.get(at + 1)?);
            }
            _ => return None,
        }
    }
    None
}

/// The line for resolv.conf, with each name once, and as many as fit.
pub fn search_line<'a>(names: impl Iterator<Item = &'a String>) -> Option<String> {
    let mut line = String::new();
    for name in names {
        if line.len() + name.len() < MAX_LETTERS && !line.split(' ').any(|it| it == name) {
            line += &format!(" {name}");
        }
    }
    (!line.is_empty()).then(|| format!("search{line}\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pointers_are_followed_and_what_is_unsound_is_passed_over() {
        for (bytes, expected) in [
            (&b"\x03Lab\x04test\0\x02dc\xc0\x04"[..], "lab.test dc.test"),
            (b"\x01a\0\0\0\0", "a"),
            (b"\x03a\nb\0\x01c\0", "c"),
            (b"\x01a\0\x01b\xc0\x03", "a"),
            (b"\x01a\0\x05b", "a"),
        ] {
            assert_eq!(parse(bytes).join(" "), expected);
        }
    }
}
