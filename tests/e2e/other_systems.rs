//! `--image-url`, and `-c` on images that are not Flatcar.

use crate::support::gpg::Gpg;
use crate::support::http::Server;
use crate::support::sandboxed;

#[test]
fn a_signed_image_gets_a_seed_in_its_own_var_with_a_new_instance_id() {
    sandboxed(|sandbox| {
        sandbox.lay_out_release();
        sandbox.write("user-data", "#cloud-config\nhostname: a\n");
        let server = Server::mirror(&sandbox.folder, |_| None);
        let install = format!(
            "glowplug install -d disk --image-url {}/other.raw -k key.asc",
            server.url
        );
        let mut ids = std::collections::HashSet::new();
        for (tree, maker, var) in [
            ("mkdir -p etc/cloud", "mkfs.ext4 -q -d tree", "var"),
            (
                "mkdir -p ostree/deploy/fedora/var",
                "mkfs.ext4 -q -d tree",
                "ostree/deploy/fedora/var",
            ),
            (
                "mkdir -p root/etc/cloud own; echo UUID=1 /var btrfs noatime,subvol=own > root/etc/fstab",
                "mkfs.btrfs -q --mixed --rootdir tree",
                "own",
            ),
        ] {
            sandbox.sh(&format!("rm -rf tree other.raw*; mkdir tree; (cd tree; {tree}); truncate -s 150M other.raw; sgdisk -n 1:0:+80M -c 1:data -n 2:0:+64M -c 2:system other.raw"));
            sandbox.partition("other.raw", "data").sh("mkfs.ext4 -q");
            sandbox.partition("other.raw", "system").sh(maker);
            sandbox.blank_file("disk");
            sandbox.run(&install).refused_for("nothing unsigned");
            Gpg::new(sandbox).sign_as_release("other.raw");
            sandbox
                .run(&format!("{install} -i config.ign"))
                .refused_for("no OEM partition");
            sandbox.sh(&format!("{install} -c user-data"));
            let id = sandbox.inside(
                "disk",
                "system",
                &format!(
                    "cd {var}/lib/cloud/seed/nocloud; cmp user-data ~/user-data; cat meta-data"
                ),
            );
            assert!(id.starts_with("instance-id: ") && ids.insert(id));
        }
    });
}
