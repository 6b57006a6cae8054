//! Identifies the cluster that a snapshot comes from, so that a backup never overwrites the
//! snapshot of another cluster.
//!
//! A snapshot does not hold etcd's cluster id, and a restore changes that id anyway. It does hold
//! the UID that Kubernetes gave the kube-system namespace, and the ids of etcd's members. The
//! database stores each record contiguously, so a byte search finds both without parsing the
//! format.

use std::collections::BTreeSet;
use std::io::{self, Read};

/// The namespace's key, between the protobuf tags of the key and of the next field.
const NAMESPACE_RECORD: &[u8] = b"\x0a\x20/registry/namespaces/kube-system\x10";
/// The protobuf tag and length of `metadata.uid`.
const UID_TAG: &[u8] = b"\x2a\x24";
const UID_BYTES: usize = 36;
const MEMBER_RECORD: &[u8] = b"{\"id\":";
/// A UID or member id ends within this many bytes of the start of its record.
const RECORD_BYTES: usize = 256;
const CHUNK_BYTES: u64 = 1 << 20;

#[derive(Debug, Default)]
pub struct Origin {
    namespace_uids: BTreeSet<uuid::Uuid>,
    member_ids: BTreeSet<u64>,
}

impl Origin {
    pub fn of(mut database: impl Read) -> io::Result<Self> {
        let (mut origin, mut window) = (Self::default(), Vec::new());
        while (&mut database).take(CHUNK_BYTES).read_to_end(&mut window)? > 0 {
            for (start, byte) in window.iter().enumerate() {
                if *byte == NAMESPACE_RECORD[0] {
                    origin
                        .namespace_uids
                        .extend(namespace_uid(&window[start..]));
                } else if *byte == MEMBER_RECORD[0] {
                    origin.member_ids.extend(member_id(&window[start..]));
                }
            }
            // Keep the tail, so that a record which spans two chunks is read whole in the next
            // round.
            window.drain(..window.len().saturating_sub(RECORD_BYTES));
        }
        Ok(origin)
    }

    /// Whether this snapshot is a later one of the cluster that `earlier` comes from. Member ids
    /// decide only if Kubernetes had not run yet. They are derived from the members' URLs, so a
    /// new, empty cluster on the same controllers has the same ids.
    pub fn continues(&self, earlier: &Self) -> bool {
        if !earlier.namespace_uids.is_empty() {
            return !self.namespace_uids.is_disjoint(&earlier.namespace_uids);
        }
        self.member_ids == earlier.member_ids || !self.member_ids.is_disjoint(&earlier.member_ids)
    }
}

fn namespace_uid(bytes: &[u8]) -> Option<uuid::Uuid> {
    let record = &bytes[..bytes.len().min(RECORD_BYTES)];
    let mut fields = record
        .strip_prefix(NAMESPACE_RECORD)?
        .windows(UID_TAG.len() + UID_BYTES);
    fields.find_map(|field| uuid::Uuid::try_parse_ascii(field.strip_prefix(UID_TAG)?).ok())
}

fn member_id(bytes: &[u8]) -> Option<u64> {
    let record = bytes.strip_prefix(MEMBER_RECORD)?;
    let digit_count = record
        .iter()
        .take(20)
        .take_while(|byte| byte.is_ascii_digit());
    let (digits, rest) = record.split_at(digit_count.count());
    rest.strip_prefix(b",\"peerURLs\":")?;
    str::from_utf8(digits).ok()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Builds a database whose records span the end of the first chunk.
    fn origin(member_ids: &[u64], namespace_uid: Option<u128>) -> Origin {
        let mut database = vec![0; CHUNK_BYTES as usize - 50];
        if let Some(uid) = namespace_uid {
            let uid = uuid::Uuid::from_u128(uid).to_string();
            let start = b"\x05\x18\x05\x2a\x90k8s\0\x0a\x0bkube-system\x12\0";
            database.extend([NAMESPACE_RECORD, start, UID_TAG, uid.as_bytes()].concat());
        }
        for id in member_ids {
            database.extend(format!("{{\"id\":{id},\"peerURLs\":[]}}{{\"id\":7}}").bytes());
        }
        Origin::of(&database[..]).unwrap()
    }

    #[test]
    fn kubernetes_identifies_a_cluster_and_members_do_so_before_it_has_run() {
        for (earlier, later, is_same) in [
            (origin(&[1], Some(1)), origin(&[2], Some(1)), true),
            (origin(&[1], Some(1)), origin(&[1], Some(2)), false),
            (origin(&[1], Some(1)), origin(&[1], None), false),
            (origin(&[1, 2], None), origin(&[2, 3], Some(1)), true),
            (origin(&[1], None), origin(&[u64::MAX], None), false),
            (origin(&[], None), origin(&[1], None), false),
        ] {
            assert_eq!(later.continues(&earlier), is_same, "{earlier:?} {later:?}");
        }
    }
}
