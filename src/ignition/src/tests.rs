//! Tests what a comparison with `ignition-validate` cannot cover: spec 2, newer specs, and configs
//! that fail only when they are applied.

use base64::prelude::*;
use serde_json::{Value, json};

use glowplug_base::warnings::Warnings;
use glowplug_base::yaml;

use super::load::{self, Options, ReadBy};
use super::model::{Config, Json, Part, Section};
use super::schema::ValueKind;
use super::{resource, schema, schema2};

const STRICT: Options<'_> = Options {
    files_dir: None,
    note: None,
    strict: true,
    read_by: ReadBy::Ignition,
};
const BUTANE: &str = "variant: flatcar\nversion: 1.1.0\n";

/// Builds a JSON config of this version. `body` is YAML, for brevity.
fn config(version: &str, body: &str) -> String {
    let mut config = yaml::parse(body).unwrap().to_json();
    config["ignition"]["version"] = version.into();
    config.to_string()
}

/// Asserts that loading fails with `cause`, or that it succeeds if `cause` is empty.
#[track_caller]
fn assert_load(source: &str, cause: &str) {
    match load::load("a", source.as_bytes(), STRICT, &Warnings::default())
        .map_err(|error| format!("{error:#}"))
    {
        Ok(_) => assert!(cause.is_empty(), "{source} was accepted"),
        Err(error) => assert!(
            !cause.is_empty() && error.contains(cause),
            "{source}: {error}"
        ),
    }
}

#[test]
fn spec_2_must_pass_its_own_rules_and_those_of_flatcars_converter() {
    let mount = "device: /dev/a, format: xfs";
    for (body, cause) in [
        (
            "storage: {files: [{filesystem: root, path: /a//b, mode: 420, append: true}]}",
            "",
        ),
        (
            "storage: {files: [{path: /a}]}",
            "filesystem: this is required",
        ),
        (
            "storage: {files: [{filesystem: root, path: a}]}",
            "absolute",
        ),
        (
            "storage: {files: [{filesystem: root, path: /a, mode: '420'}]}",
            "whole number",
        ),
        (
            "storage: {files: [{filesystem: root, path: /a, append: true, overwrite: true}]}",
            "cannot be combined with append",
        ),
        (
            "storage: {files: [{filesystem: root, path: /a, contents: {source: 'data:,a b'}}]}",
            "escaped",
        ),
        (
            "storage: {files: [{filesystem: root, path: /a}, {filesystem: root, path: /a/}]}",
            "duplicate",
        ),
        (
            "storage: {files: [{filesystem: root, path: /a/b}], links: [{filesystem: root, path: /a, target: c}]}",
            "link",
        ),
        (
            &format!(
                "storage: {{filesystems: [{{name: d, mount: {{{mount}}}}}], files: [{{filesystem: d, path: /a}}, {{filesystem: root, path: /a}}]}}"
            ),
            "",
        ),
        (
            &format!("storage: {{filesystems: [{{mount: {{{mount}, create: {{force: true}}}}}}]}}"),
            "",
        ),
        (
            &format!("storage: {{filesystems: [{{mount: {{{mount}, create: {{}}}}}}]}}"),
            "only with force",
        ),
        (
            "storage: {filesystems: [{name: d, path: /sysroot}]}",
            "have a mount",
        ),
        (
            "storage: {filesystems: [{mount: {device: /dev/a}}]}",
            "mount.format",
        ),
        (
            "storage: {disks: [{device: /dev/a, partitions: [{label: a, sizeMiB: 1}]}]}",
            "",
        ),
        (
            "storage: {disks: [{device: /dev/a, partitions: [{label: a, size: 0}]}]}",
            "sizeMiB",
        ),
        (
            "systemd: {units: [{name: a.service, enable: true}, {name: a.service, mask: false}]}",
            "",
        ),
        (
            "systemd: {units: [{name: a.service, dropins: [{name: a.conf}, {name: a.conf}]}]}",
            "duplicate",
        ),
        (
            "networkd: {units: [{name: a.network, contents: '[Match]'}]}",
            "",
        ),
        ("networkd: {units: [{name: a.conf}]}", ".network"),
        (
            "passwd: {users: [{name: a, create: {uid: 1}, system: false}]}",
            "",
        ),
        (
            "passwd: {users: [{name: a, create: {}, uid: 0}]}",
            "beside create",
        ),
        ("passwd: {users: [{name: a}, {name: a}]}", "duplicate"),
        (
            "ignition: {config: {append: [{source: 'data:,x'}]}}",
            "append[0]",
        ),
    ] {
        assert_load(&config("2.3.0", body), cause);
    }
    let old = config(
        "2.2.0",
        "storage: {disks: [{device: /dev/a, partitions: [{label: a}]}]}",
    );
    assert_load(&old, "spec 2.3 or later");
    assert!(
        load::load_for(
            "a",
            old.as_bytes(),
            Options::default(),
            false,
            &Warnings::default()
        )
        .is_ok()
    );
}

#[test]
fn a_valid_config_that_would_fail_at_boot_is_refused() {
    let file =
        |contents: &str| format!("storage: {{files: [{{path: /a, contents: {{{contents}}}}}]}}");
    let packed = resource::embed(&[b'a'; 999], true).source.to_json();
    let hashed = |bytes: &[u8]| {
        file(&format!(
            "source: {packed}, compression: gzip, verification: {{hash: {}}}",
            glowplug_base::hash::sha256(bytes)
        ))
    };
    for (body, cause) in [
        (&*hashed(&[b'a'; 999]), ""),
        (&hashed(b"b"), "its hash is"),
        (&file(&format!("source: {packed}")), ""),
        (&file("source: 'data:,a', compression: gzip"), "is not gzip"),
        (&file("source: 'data:,', compression: gzip"), "is not gzip"),
        (
            &file(&format!(
                "source: 'http://h', verification: {{hash: sha256-{}}}",
                "x".repeat(64)
            )),
            "hex digits",
        ),
        (&file("source: 's3://b/k', compression: gzip"), "S3"),
        (&file("source: 'arn:aws:s3:::b/k'"), ""),
        (&file("source: 'arn:aws:s3:::b'"), "ARN"),
        (&file("source: 'https:/h/a'"), "no host"),
        (
            &file("source: 'http://h', httpHeaders: [{name: A, value: \"b\\n\"}]"),
            "line break",
        ),
        (
            "storage: {files: [{path: /a}, {path: /a.b}, {path: /a/b}]}",
            "files[2].path: it lies beneath a file",
        ),
        (
            "storage: {raid: [{name: a, level: raid6, devices: [/a, /b, /c]}]}",
            "fewer than 4",
        ),
        (
            "passwd: {users: [{name: a, passwordHash: \"$6$a\\n\"}]}",
            "line break",
        ),
        (
            "{storage: {files: [{path: /etc/systemd/system/a.path}]}, systemd: {units: [{name: a.path, contents: '#'}]}}",
            "a unit",
        ),
    ] {
        assert_load(&config("3.4.0", body), cause);
    }
}

#[test]
fn an_embedded_ca_bundle_may_hold_only_certificates() {
    let pem = rcgen::generate_simple_self_signed([]).unwrap().cert.pem();
    for (bundle, cause) in [
        (pem.repeat(2), ""),
        (format!("{pem}\n"), "empty line"),
        ("text".to_owned(), "PEM"),
    ] {
        let tls = json!({"certificate_authorities": [{"inline": bundle}]});
        assert_load(
            &format!("{BUTANE}ignition: {{security: {{tls: {tls}}}}}"),
            cause,
        );
    }
}

#[test]
fn embedded_configs_are_checked_alone_and_merged() {
    let parent = |child: &str| {
        let source = format!("data:;base64,{}", BASE64_STANDARD.encode(child));
        let file = "{path: /a, user: {id: 1}}";
        config(
            "3.3.0",
            &format!(
                "{{ignition: {{config: {{merge: [{{source: '{source}'}}]}}}}, storage: {{files: [{file}]}}}}"
            ),
        )
    };
    let relative = config("3.3.0", "storage: {files: [{path: a}]}");
    assert_load(&parent(&config("2.3.0", "{}")), "");
    assert_load(
        &parent(&relative),
        "merge[0], line 1: storage.files[0].path",
    );
    assert_load(&parent(&parent(&relative)), "absolute path");
    assert_load(&parent(BUTANE), "not Ignition JSON");
    assert_load(
        &parent(&config(
            "3.3.0",
            "storage: {files: [{path: /a, user: {name: b}}]}",
        )),
        "the merged config",
    );
}

#[test]
fn an_embedded_child_may_be_butane_only_for_glowplug() {
    let options = Options {
        read_by: ReadBy::Glowplug,
        ..STRICT
    };
    let load = |source: &str| load::load("a", source.as_bytes(), options, &Warnings::default());
    let merging =
        |child: &str| format!("{BUTANE}ignition: {{config: {{merge: [{{inline: {child:?}}}]}}}}");
    let replaced_by = |child: &str| {
        let source = resource::plain(child.as_bytes());
        config(
            "3.3.0",
            &format!("ignition: {{config: {{replace: {}}}}}", source.to_json()),
        )
    };
    let child = format!("{BUTANE}storage: {{disks: [{{device: /dev/a}}]}}");
    for parent in [
        merging(&child),
        replaced_by(&child),
        replaced_by(&merging(&child)),
    ] {
        assert_load(&parent, "Butane must be translated");
        let config = load(&parent).unwrap().config;
        assert!(load::check_for_ignition("a", &config).is_err());
        let resolved = super::resolve::resolve(
            config,
            &|_| unreachable!(),
            ReadBy::Glowplug,
            &Warnings::default(),
        );
        assert_eq!(resolved.unwrap().storage.disks[0].device, "/dev/a");
    }
    let error = load(&merging(&child.replace("/dev/a", "a"))).err().unwrap();
    assert!(
        error
            .to_string()
            .contains("merge[0], line 3: storage.disks[0].device"),
        "{error}"
    );
}

#[test]
fn an_enabled_unit_needs_a_setting_under_install() {
    for (units, cause) in [
        (
            r#"{name: a.service, enabled: true, contents: "[Install]\nWantedBy=b.target"}"#,
            "",
        ),
        (
            r#"{name: a.service, enabled: true, contents: "[Install]\n#WantedBy=b.target"}"#,
            "no [Install]",
        ),
        (
            r#"{name: a@.service, contents: "[Service]"}, {name: a@b.service, enabled: true}"#,
            "template has no [Install]",
        ),
    ] {
        assert_load(&format!("{BUTANE}systemd: {{units: [{units}]}}"), cause);
    }
}

#[test]
fn json_is_read_as_go_reads_it() {
    let source = r#"{"Ignition": {"VERSION": "3.3.0"},
        "storage": {"disks": [{"device": "/dev/a", "WipeTable": true}]},
        "storage": {"files": [{"path": "/a"}]}}"#;
    let storage = load::load(
        "a",
        source.as_bytes(),
        Options::default(),
        &Warnings::default(),
    )
    .unwrap()
    .config
    .storage
    .to_json();
    assert_eq!(
        storage,
        json!({"disks": [{"device": "/dev/a", "wipeTable": true}], "files": [{"path": "/a"}]})
    );
    assert_load(source, "storage: this key is given twice");
    assert_load(
        &source.replace("\"/a\"", "\"a\""),
        "a, line 3: storage.files[0].path",
    );
}

#[test]
fn text_in_butane_stays_text_even_inside_another_file() {
    for text in [
        "no",
        "1.10",
        "0755",
        "1e3",
        "12:30",
        "2024-01-01",
        "True",
        "0x1F",
        ".inf",
    ] {
        let tree = yaml::parse(&format!(
            "{BUTANE}passwd:\n  users:\n  -\n  - name: a\n    groups:\n    - {text}"
        ))
        .unwrap();
        assert_eq!(
            load::load_tree("a", &tree, STRICT, &Warnings::default())
                .unwrap()
                .passwd
                .users
                .to_json(),
            json!([{"name": "a", "groups": [text]}])
        );
    }
}

#[test]
fn a_number_with_a_point_is_whole_only_in_butane() {
    let body = |mode: &str| format!("storage: {{files: [{{path: /a, mode: {mode}}}]}}");
    assert_load(&format!("{BUTANE}{}", body("420.0")), "");
    assert_load(&format!("{BUTANE}{}", body("420.5")), "no point");
    assert_load(&format!("{BUTANE}{}", body("0680")), "octal");
    assert_load(&config("3.3.0", &body("420.0")), "no point");
}

#[test]
fn the_error_for_a_wrong_file_says_what_the_file_is() {
    for (source, kind) in [
        (
            "networkd: {units: []}",
            "it is a Container Linux Config; rewrite",
        ),
        (
            "storage: {files: [{filesystem: root}]}",
            "it is a Container Linux Config; rewrite",
        ),
        ("passwd: {users: []}", "or Butane that lacks a variant"),
        ("write_files: []", "cloud-config"),
        ("#!/bin/sh\necho a: b: c", "a script"),
        ("<!DOCTYPE html>", "HTML"),
        ("```yaml\nvariant: flatcar", "Markdown"),
        ("// note\n{}", "comment"),
        ("ignition: {version: 3.3.0}", "Ignition config in YAML"),
        (r#"{"apiVersion": "v1"}"#, "Kubernetes"),
        (r#""{\"ignition\": {}}""#, "quoted"),
        (&BASE64_STANDARD.encode(config("3.3.0", "{}")), "base64"),
        (
            "variant: flatcar\nversion: 1.10",
            "line 2: the Butane variant \"flatcar\" of version \"1.10\"",
        ),
        (r#"{"variant": "fcos", "version": "1.7.0"}"#, ""),
    ] {
        assert_load(source, kind);
    }
}

#[test]
fn all_of_many_mistakes_are_counted() {
    let keys: Value = (0..5000)
        .map(|index| (format!("k{index}"), json!(1)))
        .collect();
    assert_load(&config("3.3.0", &keys.to_string()), "5000 mistakes");
}

#[test]
fn the_model_writes_back_what_it_read() {
    let source = concat!(
        r#"{"systemd":{"units":[{"mask":false,"x":[1],"name":"a","contents":null}]},"new":{},"#,
        r#""storage":{"links":[],"files":[{"mode":"7","path":"","append":true,"user":{}}]},"#,
        r#""ignition":{"version":"2.3.0"}}"#
    );
    let mut config = super::parse(source.as_bytes()).unwrap();
    assert_eq!(config.to_string(), source);
    assert_eq!(config.mistyped_key(), Some("mode"));
    config.systemd.units[0].contents = "b".to_owned();
    assert_eq!(config.to_string(), source.replace("null", "\"b\""));
}

#[test]
fn every_key_of_every_spec_is_a_field_of_its_type() {
    /// Builds a value with every key. The first `wrong` values have the right type, and the next
    /// has a type that no field accepts.
    fn example(kind: &ValueKind, wrong: &mut isize) -> Value {
        *wrong -= 1;
        match kind {
            _ if *wrong == -1 => json!(0.5),
            ValueKind::Text => json!("a"),
            ValueKind::Integer => json!(1),
            ValueKind::Boolean => json!(true),
            ValueKind::List(kind) => json!([example(kind, wrong)]),
            ValueKind::Object(keys) => (keys.iter())
                .map(|key| (key.name, example(key.kind, wrong)))
                .collect(),
        }
    }
    for spec in [&schema::CONFIG, &schema2::CONFIG] {
        let mut count = -1;
        let whole = Config::from_json(example(spec, &mut count));
        assert!(whole.mistyped_key().is_none() && whole.has(Config::storage));
        // The model reports a wrong type only for a key that it knows.
        for mut wrong in 1..-count - 1 {
            let json = example(spec, &mut wrong);
            assert!(
                Config::from_json(json.clone()).mistyped_key().is_some(),
                "{json}"
            );
        }
    }
}
