//! `glowplug mirror`.

use crate::support::configs::CLUSTER;
use crate::support::http::{Response, Server};
use crate::support::release::{self, IMAGE_NAME};
use crate::support::{binary, sandboxed};

#[test]
fn a_cluster_is_cached_in_matchboxs_layout_and_only_what_is_bad_is_fetched_again() {
    sandboxed(|sandbox| {
        sandbox.lay_out_release();
        sandbox.add_pxe_files();
        sandbox.sh("mkdir pxe; echo k > pxe/glowplug-vmlinuz; echo i > pxe/glowplug-initrd.gz; echo program > mirror/program
            cp packed mirror/current/flatcar_production_ami_image.bin.bz2; cp packed.sig mirror/current/flatcar_production_ami_image.bin.bz2.sig");
        let server = Server::mirror(&sandbox.path("mirror"), |_| None);
        let download = format!(
            "{{url: '{}/program', hash: {}}}",
            server.url,
            sandbox.sh("sha512sum < mirror/program | cut -c-128")
        );
        sandbox.write(
            "cluster.yaml",
            format!(
                "{}oem_type: ami\ndownloads: {{kubelet: &d {download}, cni: *d, etcd: *d}}",
                CLUSTER.replace("4459.2.1", "current")
            ),
        );
        let mirror = format!(
            "glowplug mirror cluster.yaml -o assets -b {} -k key.asc --pxe pxe",
            server.url
        );
        assert_eq!(sandbox.sh(&mirror).matches("fetched").count(), 7);
        sandbox.sh(&format!("cmp assets/glowplug/glowplug {}; diff -r -x glowplug -x glowplug.sha256 pxe assets/glowplug
            (cd assets/glowplug; sha256sum -c glowplug.sha256); cmp assets/downloads/etcd/*/etcd mirror/program
            cd assets/flatcar/current; test -s version.txt; gpg -q --dearmor < Flatcar_Image_Signing_Key.asc > ~/ring
            for signature in *.sig; do gpgv --keyring ~/ring $signature ${{signature%.sig}}; done; test $(ls -A | wc -l) = 10", binary().display()));

        let before = server.image_requests().len();
        assert!(
            !sandbox.sh(&mirror).contains("fetched") && server.image_requests().len() == before
        );
        sandbox.sh(&format!(
            "echo damage >> assets/flatcar/current/{IMAGE_NAME}"
        ));
        assert_eq!(sandbox.sh(&mirror).matches("fetched").count(), 1);
        sandbox.blank_file("disk");
        sandbox.sh("glowplug install -d disk -b assets/flatcar -k key.asc -i config.ign");
        sandbox.assert_installed_with_config("disk");

        sandbox
            .run(&format!(
                "rm -r assets/downloads; echo other > mirror/program; {mirror}"
            ))
            .fails(1, "its hash is");
        assert_eq!(sandbox.sh("find assets/downloads -type f"), "");
    });
}

#[test]
fn a_broken_run_is_resumed_and_an_unverified_file_never_gets_its_name() {
    sandboxed(|sandbox| {
        sandbox.lay_out_release();
        sandbox.add_pxe_files();
        let mirror = |server: &Server| {
            sandbox.run(&format!(
                "glowplug mirror -V 9999.0.0 -o assets -b {} -k key.asc --timeout 1",
                server.url
            ))
        };
        let (image, part) = (
            format!("assets/flatcar/9999.0.0/{IMAGE_NAME}"),
            format!("assets/flatcar/9999.0.0/.{IMAGE_NAME}.part"),
        );
        let failing = Server::mirror(&sandbox.path("mirror"), |request| {
            request.is_for_image().then(|| {
                if request.repeat == 0 {
                    Response::new(200, release::packed()).cut_at(1_000_000)
                } else {
                    Response::new(503, "")
                }
            })
        });
        mirror(&failing).fails(1, "gave up");
        assert!(!sandbox.path(&image).exists());
        let sound = Server::mirror(&sandbox.path("mirror"), |_| None);
        mirror(&sound).succeeds();
        assert_eq!(
            sound
                .image_requests()
                .iter()
                .map(|request| request.header("range"))
                .collect::<Vec<_>>(),
            [Some("bytes=1000000-")]
        );

        for leftover in ["echo stale", "cat packed", "cat packed packed"] {
            sandbox.sh(&format!(
                "cmp packed {image}; rm {image}; {leftover} > {part}"
            ));
            mirror(&sound).succeeds();
        }
        let without_ranges = Server::mirror(&sandbox.path("mirror"), |request| {
            request
                .is_for_image()
                .then(|| Response::new(200, release::packed()))
        });
        sandbox.sh(&format!("rm {image}; cat packed packed > {part}"));
        mirror(&without_ranges).succeeds();
        sandbox.sh(&format!("cmp packed {image}; echo stale > {part}"));
        mirror(&sound).succeeds();
        assert!(!sandbox.path(&part).exists());

        sandbox.sh(&format!("rm {image}; echo tampered >> packed"));
        mirror(&sound).fails(1, "bad signature");
        assert!(!sandbox.path(&image).exists() && !sandbox.path(&part).exists());
    });
}

#[test]
fn pxe_files_are_needed_only_by_machines_that_boot_them() {
    sandboxed(|sandbox| {
        sandbox.lay_out_release();
        sandbox.add_pxe_files();
        // The kernel's twin still has its signature.
        sandbox.sh("rm mirror/current/flatcar_production_pxe*; echo program > mirror/program");
        let server = Server::mirror(&sandbox.path("mirror"), |_| None);
        let download = format!(
            "{{url: '{}/program', hash: {}}}",
            server.url,
            sandbox.sh("sha256sum < mirror/program | cut -c-64")
        );
        let mirror = |more: &str| {
            let cluster = CLUSTER.replace("4459.2.1", "current");
            sandbox.write(
                "cluster.yaml",
                format!(
                    "{cluster}cached_install: true\ndownloads: {{kubelet: &d {download}, cni: *d, etcd: *d}}\n{more}"
                ),
            );
            sandbox.run(&format!(
                "glowplug mirror cluster.yaml -o assets -b {} -k key.asc",
                server.url
            ))
        };
        mirror("installer: flatcar").refused_for("use installer: glowplug");
        assert_eq!(
            mirror("")
                .succeeds()
                .stderr()
                .matches("is left out")
                .count(),
            2
        );
        assert_eq!(
            sandbox.sh(&format!(
                "cmp packed assets/flatcar/current/{IMAGE_NAME}; find assets -name '.*'"
            )),
            ""
        );

        sandbox.sh("ln -sfn 4459.2.1 assets/flatcar/current");
        mirror("").refused_for("of another channel");
    });
}

/// Matchbox's example profile names no version, and its cache has no `current`.
#[test]
fn a_cache_of_one_version_installs_when_none_is_named() {
    sandboxed(|sandbox| {
        sandbox.lay_out_release();
        sandbox.blank_file("disk");
        sandbox.sh("glowplug mirror -V 9999.0.0 -o assets -b mirror -k key.asc");
        let server = Server::mirror(&sandbox.path("assets"), |request| {
            (request.path == "/flatcar/")
                .then(|| Response::new(200, "<pre>\n<a href=\"9999.0.0/\">9999.0.0/</a>\n</pre>"))
        });
        let install = |base: &str| {
            sandbox.run(&format!(
                "glowplug install -d disk -b {base}/flatcar -k key.asc -i config.ign"
            ))
        };
        assert!(
            install(&server.url)
                .succeeds()
                .stdout()
                .contains("9999.0.0")
        );
        sandbox.assert_installed_with_config("disk");
        sandbox.sh("mkdir assets/flatcar/4459.2.1");
        install("assets").refused_for("name one of 4459.2.1, 9999.0.0");
    });
}
