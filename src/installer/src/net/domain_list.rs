//! Parses lists of domain names in DNS wire format, which DHCP, DHCPv6 and router advertisements
//! use for search lists.

use glowplug_cluster::kube::names;

/// musl reads no more than this from the `search` line of resolv.conf.
const MAX_LINE_BYTES: usize = 240;
/// A name cannot have more labels than this, so more steps mean that the compression pointers form
/// a loop.
const MAX_STEPS: usize = 128;

/// Returns the valid names, stopping at the first name that cannot be decoded.
pub fn parse(bytes: &[u8]) -> Vec<String> {
    let (mut domains, mut offset) = (Vec::new(), 0);
    while let Some((name, next)) = name_at(bytes, offset) {
        domains.extend(names::dns_name(&name));
        offset = next;
    }
    domains
}

/// Returns the name at `offset`, and the offset of the next name.
fn name_at(bytes: &[u8], mut offset: usize) -> Option<(String, usize)> {
    let (mut labels, mut next) = (Vec::new(), None);
    for _ in 0..MAX_STEPS {
        match usize::from(*bytes.get(offset)?) {
            0 => return Some((labels.join("."), next.unwrap_or(offset + 1))),
            len @ 1..64 => {
                labels.push(String::from_utf8_lossy(
                    bytes.get(offset + 1..offset + 1 + len)?,
                ));
                offset += 1 + len;
            }
            high @ 0xc0.. => {
                next.get_or_insert(offset + 2);
                offset = (high & 0x3f) << 8 | usize::from(*bytes.get(offset + 1)?);
            }
            _ => return None,
        }
    }
    None
}

/// Returns the `search` line for resolv.conf, with duplicates removed and as many names as fit.
pub fn search_line<'a>(names: impl Iterator<Item = &'a String>) -> Option<String> {
    let mut line = String::new();
    for name in names {
        if line.len() + name.len() < MAX_LINE_BYTES && !line.split(' ').any(|listed| listed == name)
        {
            line += &format!(" {name}");
        }
    }
    (!line.is_empty()).then(|| format!("search{line}\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pointers_are_followed_and_invalid_names_are_skipped() {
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
