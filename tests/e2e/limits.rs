//! Input past each stated limit is refused, and input just below it is taken, under a cap on
//! memory and on CPU time.

use serde_json::json;

use crate::support::http::{Response, Server};
use crate::support::{Ran, Sandbox, sandboxed};

fn capped(sandbox: &Sandbox, mebibytes: u64, arguments: &str) -> Ran {
    sandbox.run(&format!(
        "prlimit --data={} --cpu=15 glowplug {arguments}",
        mebibytes << 20
    ))
}

const BUTANE: &str = "variant: flatcar\nversion: 1.1.0\n";

#[test]
fn configs_that_are_too_large_too_deep_or_that_multiply() {
    sandboxed(|sandbox| {
        let laughs: String = (1..12)
            .map(|level| {
                format!(
                    "a{level}: &a{level} [{}]\n",
                    format!("*a{},", level - 1).repeat(9)
                )
            })
            .collect();
        let cases = [
            (
                format!("{{\"ignition\":{}", "[".repeat(1 << 20)),
                "recursion limit",
            ),
            (format!("{BUTANE}a: {}", "[".repeat(1 << 20)), "limit"),
            (format!("{BUTANE}a:\n{}", "- ".repeat(1 << 20)), "limit"),
            (format!("{BUTANE}a0: &a0 ha\n{laughs}"), "alias"),
            (
                format!(
                    "{BUTANE}a: &a {}\nb: [{}]",
                    "x".repeat(900_000),
                    "*a,".repeat(9_000)
                ),
                "too large",
            ),
        ];
        for (text, cause) in cases {
            sandbox.write("input", text);
            capped(sandbox, 256, "translate input").refused_for(cause);
        }
        for (command, cause) in [
            ("translate", "16.0 MiB"),
            ("node --root root --config", "1.0 MiB"),
            ("render -o out", "32.0 MiB"),
        ] {
            capped(sandbox, 256, &format!("{command} /dev/zero"))
                .refused_for(&format!("limit of {cause}"));
        }
    });
}

#[test]
fn a_config_just_below_the_limit_is_translated_and_merged() {
    sandboxed(|sandbox| {
        let file = |index| {
            format!(
                "  - {{path: /etc/many/{index}, contents: {{inline: {}}}}}\n",
                "x".repeat(250)
            )
        };
        sandbox.write(
            "input",
            format!(
                "{BUTANE}storage:\n  files:\n{}",
                (0..50_000).map(file).collect::<String>()
            ),
        );
        let merged = capped(sandbox, 1024, "translate input --snippet input")
            .succeeds()
            .stdout();
        assert_eq!(merged.matches("/etc/many/").count(), 50_000);
    });
}

/// Any of these would exceed the cap on CPU time if its cost grew with its square.
#[test]
fn many_snippets_trees_and_mistakes_cost_only_their_size() {
    sandboxed(|sandbox| {
        for index in 0..8000 {
            let files = format!(
                "storage: {{files: [{{path: /a/{index}}}], links: [{{path: /b/{index}, target: a}}]}}"
            );
            sandbox.write(&index.to_string(), format!("{BUTANE}{files}"));
        }
        let merged = capped(sandbox, 256, "translate 0 $(seq -f '--snippet %g' 7999)")
            .succeeds()
            .stdout();
        assert_eq!(merged.matches("\"/a/").count(), 8000);

        sandbox.sh("mkdir tree; touch tree/leaf");
        let trees: String = (0..8000)
            .map(|index| format!("  - {{local: tree, path: /{index}}}\n"))
            .collect();
        sandbox.write("input", format!("{BUTANE}storage:\n  trees:\n{trees}"));
        assert_eq!(
            capped(sandbox, 256, "translate input -d .")
                .succeeds()
                .stdout()
                .matches("/leaf")
                .count(),
            8000
        );

        let keys: String = (0..100_000).map(|index| format!("k{index}: 1\n")).collect();
        sandbox.write(
            "input",
            format!(
                "{BUTANE}{keys}storage: {{files: [{{path: {}}}]}}",
                "/a".repeat(300_000)
            ),
        );
        capped(sandbox, 256, "translate --strict input").refused_for("100000 mistakes");
    });
}

#[test]
fn servers_keys_and_images_that_do_not_end() {
    sandboxed(|sandbox| {
        sandbox.lay_out_release();
        sandbox.blank_file("disk");
        let install =
            |flags: &str| capped(sandbox, 256, &format!("install -d disk -k key.asc {flags}"));
        let circle = Server::start(|_| Response::new(302, "").header("Location: /again"));
        install(&format!("-b {}", circle.url)).refused_for("redirects");
        assert!(circle.requests().len() <= 11);
        install("-b mirror -k /dev/zero").refused_for("limit of 1.0 MiB");
        sandbox.sh("ln -s packed endless; ln -s /dev/zero endless.sig");
        install("-f endless").refused_for("limit of 64.0 KiB");

        let looping = Server::start_on(81, |_| {
            Response::new(
                200,
                json!({"ignition": {"version": "3.4.0", "config": {"merge": [{"source": "http://127.0.0.1:81/"}]}}})
                    .to_string(),
            )
        });
        install(&format!("-b mirror --snippet {}", looping.url))
            .refused_for("depth of more than 10");
        let bomb = sandbox.sh("head -c 10M /dev/zero | gzip > part; for _ in {1..100}; do cat part; done | base64 -w0");
        let merge = json!([{"source": format!("data:;base64,{bomb}"), "compression": "gzip"}]);
        sandbox.write(
            "bomb.ign",
            json!({"ignition": {"version": "3.4.0", "config": {"merge": merge}}}).to_string(),
        );
        install("-b mirror --snippet bomb.ign").refused_for("limit");

        sandbox.sh("head -c 3M image.bin | xz --lzma2=dict=1G,mf=hc3 > wide.xz; head -c 3M image.bin | zstd --long=30 > wide.zst");
        install("-f wide.xz").refused_for("memory");
        install("-f wide.zst").refused_for("memory");
        // A terabyte of zeros after the image's end.
        sandbox.sh("head -c 40M /dev/zero | bzip2 > part; for _ in {1..15}; do cat part part > more; mv more part; done; cat packed part > long");
        install("-f long --verify-first always").refused_for("far beyond the end");
        install("-f long").fails(1, "far beyond the end");
        assert!(sandbox.has_no_table("disk"));
    });
}
