//! Whose signature counts, against real GnuPG and Flatcar's real key.

use crate::support::gpg::Gpg;
use crate::support::release::IMAGE_NAME;
use crate::support::{Ran, Sandbox, sandboxed, shared_data};

/// Verifies the file `signed` against `signed.sig`, by downloading it from a mirror in a folder.
fn verify(sandbox: &Sandbox, flags: &str) -> Ran {
    sandbox.run(&format!("mkdir -p m/1; cp signed m/1/{IMAGE_NAME}; cp signed.sig m/1/{IMAGE_NAME}.sig; glowplug install -D -b m -V 1 --timeout 0 {flags}"))
}

#[test]
fn flatcars_real_signature_verifies_by_the_pinned_fingerprint() {
    let Some(data) = shared_data() else { return };
    sandboxed(|sandbox| {
        sandbox.sh(&format!(
            "mkdir -p m/1; cp {0}/flatcar-image-signing-key.asc m/1/Flatcar_Image_Signing_Key.asc
             cat {0}/flatcar-signed-sample/version.txt > signed; cp {0}/flatcar-signed-sample/version.txt.sig signed.sig",
            data.display()
        ));
        assert!(
            verify(sandbox, "")
                .succeeds()
                .stderr()
                .contains("signed by ")
        );
        sandbox.sh("cmp {m/1,.}/Flatcar_Image_Signing_Key.asc; echo >> signed");
        verify(sandbox, "").refused_for("bad signature");
    });
}

#[test]
fn expiry_is_judged_at_signing_time() {
    sandboxed(|sandbox| {
        let gpg = Gpg::new(sandbox);
        sandbox.write("signed", "data");
        let (primary, subkey) = gpg.new_key("old", "2y");
        gpg.run_in(2021, "-b signed");
        verify(sandbox, "-k old.asc").succeeds();

        gpg.run_in(2021, &format!("--quick-set-expire {primary} 10y {subkey}"));
        gpg.run_in(2023, "-b signed");
        verify(sandbox, "-k old.asc").refused_for(&format!("{subkey} had expired"));
        gpg.export("old");
        verify(sandbox, "-k old.asc").succeeds();
    });
}

#[test]
fn revoked_keys_weak_hashes_and_unknown_issuers_are_named() {
    sandboxed(|sandbox| {
        let gpg = Gpg::new(sandbox);
        sandbox.write("signed", "data");
        let (primary, subkey) = gpg.new_key("one", "never");
        gpg.new_key("two", "never");
        for (flags, cause) in [
            ("--digest-algo SHA1", "weak hash SHA1"),
            ("--digest-algo MD5", "weak hash MD5"),
            ("--textmode", "--textmode"),
        ] {
            gpg.run(&format!("-u one {flags} -b signed"));
            verify(sandbox, "-k one.asc").refused_for(cause);
        }
        gpg.run_in(2021, "-u one -b signed");
        verify(sandbox, "-k two.asc")
            .refused_for(&format!("is by {subkey}, which is not in the key"));
        // A mirror's own word for its key is worth nothing.
        sandbox.sh("cp one.asc m/1/Flatcar_Image_Signing_Key.asc");
        verify(sandbox, "").refused_for("pinned fingerprint");

        sandbox.sh("cp one.asc before.asc");
        gpg.run(&format!(
            "--command-fd 0 --edit-key {primary} <<< $'key 1\\nrevkey\\ny\\n1\\n\\ny\\nsave'"
        ));
        gpg.export("one");
        verify(sandbox, "-k one.asc").refused_for(&format!("{subkey} is revoked"));
        verify(sandbox, "-k <(cat before.asc one.asc)").refused_for("is revoked");

        gpg.run("-u two -b signed");
        gpg.run("--import <(sed s/^:// $(grep -l two .gnupg/openpgp-revocs.d/* | xargs grep -l 'uid  *two'))");
        gpg.export("two");
        verify(sandbox, "-k two.asc").refused_for("is revoked");
    });
}

#[test]
fn keys_and_signatures_are_read_in_any_form_that_gpg_and_editors_leave() {
    sandboxed(|sandbox| {
        let gpg = Gpg::new(sandbox);
        sandbox.write("signed", "data");
        gpg.new_key("other", "never");
        gpg.run("--quick-generate-key signer ed25519 sign never");
        gpg.export("signer");
        gpg.run("-u other -u signer --armor -o signed.sig -b signed");
        for form in [
            "gpg --dearmor < signer.asc",
            "printf '\\xef\\xbb\\xbf'; sed 's/$/\\r/' signer.asc",
            "echo a note; head -c -1 signer.asc",
        ] {
            verify(sandbox, &format!("-k <({form})")).succeeds();
        }
        verify(sandbox, "-k signed").refused_for("not an OpenPGP public key");
        sandbox.shield_host();
        sandbox.sh("install -D signer.asc /etc/glowplug/keys/own.asc");
        verify(sandbox, "").succeeds();
        sandbox.write("signed.sig", "404 page not found");
        verify(sandbox, "").refused_for("not a detached OpenPGP signature");
    });
}
