//! The manual's example that needs root. tests/plain has the others.

use crate::support::configs::first_yaml;
use crate::support::sandboxed;

#[test]
fn the_example_snippet_keeps_its_partition() {
    sandboxed(|sandbox| {
        sandbox.lay_out_release();
        sandbox.write("snippet.bu", first_yaml(sandbox, "reference/snippets"));
        let install = "glowplug install -d disk -b mirror -k key.asc --snippet snippet.bu --keep-partition data";
        let data_id = "blkid -p -O $(($(sgdisk -p disk | awk '$7 == \"data\" { print $2 }') * 512)) -s UUID -o value disk";
        let first = sandbox.sh(&format!("truncate -s 21G disk; {install} >&2; {data_id}"));
        assert_eq!(
            (
                first.len(),
                sandbox.sh(&format!("{install} >&2; {data_id}"))
            ),
            (36, first.clone())
        );
    });
}
