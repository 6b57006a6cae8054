//! What the host lacks: md, LVM, LUKS, multipath, disks with serials, udev and Ignition's disks stage.

use serde_json::{Value, json};

use crate::machine::{DISK, FROM_MIRROR, NIC, built};
use crate::support::{Sandbox, sandboxed};

/// Makes blank disks, and returns QEMU's flags for them. Each is `NAME SIZE DEVICE`.
fn disks(sandbox: &Sandbox, disks: &[&str]) -> String {
    let flags = |disk: &&str| {
        let [name, size, device] = disk.splitn(3, ' ').collect::<Vec<_>>()[..] else {
            panic!("{disk}")
        };
        sandbox.sh(&format!("truncate -s {size} {name}"));
        format!(
            "-drive file={name},format=raw,if=none,id={name},discard=unmap -device {device},drive={name} "
        )
    };
    disks.iter().map(flags).collect()
}

/// In the guest, `install` writes the small release, and `refused CAUSE ...` expects a refusal.
fn run_script(sandbox: &Sandbox, hardware: &str, script: &str) -> String {
    sandbox.lay_out_release();
    sandbox.sh("mkdir -p extra; zstd -q < image.bin > extra/image; cp config.ign extra");
    let helpers = "install() { glowplug install -f /image -i /config.ign --verify-first never \"$@\"; }
refused() { cause=$1; shift; status=0; install \"$@\" 2>/log || status=$?; cat /log; test $status = 2; grep -q \"$cause\" /log; }
lvm() { command=$1; shift; /usr/bin/lvm $command --config 'activation { udev_sync=0 udev_rules=0 } devices { obtain_device_list_from_udev=0 }' \"$@\"; }\n";
    sandbox.run_in_guest(hardware, &format!("{helpers}{script}"))
}

#[test]
fn stacks_are_named_and_released_from_the_top_down() {
    sandboxed(|sandbox| {
        let hardware = disks(
            sandbox,
            &["disk 400M virtio-blk-pci", "other 400M virtio-blk-pci"],
        );
        run_script(
            sandbox,
            &hardware,
            "
sgdisk -n 1:220M:+80M -n 2:0:+80M /dev/vda
mdadm --create /dev/md0 --run --level 1 --raid-devices 2 --assume-clean /dev/vda1 /dev/vda2
lvm vgcreate old /dev/md0; lvm lvcreate -Zn -L 60M -n data old
echo key | cryptsetup luksFormat -q --pbkdf pbkdf2 --pbkdf-force-iterations 1000 /dev/mapper/old-data
echo key | cryptsetup open /dev/mapper/old-data secret
mkfs.ext4 -q /dev/mapper/secret; mount -t ext4 /dev/mapper/secret /mnt
refused 'secret is mounted at /mnt.*dm-crypt volume secret.*LVM volume old-data.*md RAID array md0' -d /dev/vda
umount /mnt
install -d /dev/vda
test -z \"$(ls /sys/block | grep -e dm- -e md0)\"

mdadm --create /dev/md1 --run --level 1 --raid-devices 2 --assume-clean /dev/vda /dev/vdb
refused 'which also uses /dev/vdb' -d /dev/vda
install -d /dev/vda --release-in-use
",
        );
        sandbox.assert_installed_with_config("disk");
        sandbox
            .run("blkid -p --offset 220M --size 80M disk")
            .exits(2);
        assert_eq!(
            sandbox.sh("blkid -p -o value -s TYPE other"),
            "linux_raid_member"
        );
    });
}

#[test]
fn a_data_array_outlives_its_system_disk_and_a_member() {
    sandboxed(|sandbox| {
        let data = ["one", "two", "three"].map(|name| format!("{name} 40M virtio-blk-pci"));
        let [one, two, three] = data.each_ref().map(String::as_str);
        let hardware = disks(
            sandbox,
            &[
                "disk 300M virtio-blk-pci",
                one,
                two,
                three,
                "small 20M virtio-blk-pci",
            ],
        );
        run_script(
            sandbox,
            &hardware,
            r#"
describe() {
    echo "{variant: flatcar, version: 1.0.0, storage: {raid: [{name: data, level: $1, devices: [$2]}],
        filesystems: [{device: /dev/md/data, format: ext4, label: DATA}]}}" > /array.bu
}
on_array() { mdadm --assemble /dev/md9 --run $1; mount -t ext4 /dev/md9 /mnt; sh -ec "$2"; umount /mnt; mdadm --stop /dev/md9; }
blank() { dd if=/dev/zero of=$1 bs=1M count=$2 conv=fsync; }
again() { install -d /dev/vda --snippet /array.bu "$@"; }
dd if=/dev/urandom of=/data bs=1M count=8

describe raid1 '/dev/vdb, /dev/vdc'
again -y | grep '^Make: .*raid1 array'; again
on_array '/dev/vdb /dev/vdc' 'cp /data /mnt; mdadm --wait /dev/md9 || true'
blank /dev/vda 2
again -y > /plan; grep '^Reuse: .*raid1 array' /plan; test -z "$(grep Rebuild /plan)"; again
on_array '/dev/vdb /dev/vdc' 'cmp /data /mnt/data'

describe raid1 '/dev/vde, /dev/vdc'
refused 'vde is too small' -d /dev/vda --snippet /array.bu
describe raid1 '/dev/vdb, /dev/vdc'
blank /dev/vdb 40; mkfs.ext4 -q /dev/vdb
refused 'vdb holds ext4' -d /dev/vda --snippet /array.bu
blank /dev/vdb 40
again -y > /plan; grep '^Rebuild: .*onto /dev/vdb' /plan; grep '^Reuse: .*ext4' /plan; again
on_array /dev/vdb 'cmp /data /mnt/data'

# A used disk takes a member's place, under a snippet that wipes its table.
mdadm --create /dev/md/other --run --force --level 1 --raid-devices 1 /dev/vdc; mdadm --stop /dev/md/other
sed -i 's|storage: {|&disks: [{device: /dev/vdc, wipe_table: true}], |' /array.bu
again -y | grep '^Rebuild: .*onto /dev/vdc'; again
on_array /dev/vdc 'cmp /data /mnt/data'

blank /dev/vdb 40; blank /dev/vdc 40
describe raid5 '/dev/vdb, /dev/vdc, /dev/vdd'
again; on_array '/dev/vdb /dev/vdc /dev/vdd' 'cp /data /mnt; mdadm --wait /dev/md9 || true'
blank /dev/vdb 40
again -y | grep '^Reuse: .*ext4'; again
on_array '/dev/vdb /dev/vdd' 'cmp /data /mnt/data'
blank /dev/vdb 40; blank /dev/vdc 40
refused 'whole or can be rebuilt' -d /dev/vda --snippet /array.bu

# The file's disk is not this computer's.
cat > /cluster.yaml <<END
{cluster_name: m, matchbox_http_endpoint: 'http://m', ssh_authorized_key: ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIKYN0jacfkgeGNYUn8WJE1xFC92+bEs5qNUCLQod2s73, install_disk: /dev/vda,
 master_address: k8s, cfssl: {servers: [ca]}, workers: [{name: w1, mac: '52:54:00:00:00:99', domain: w1}]}
END
refused 'this is not w1' --cluster /cluster.yaml --machine w1
"#,
        );
        sandbox.assert_installed_with_config("disk");
    });
}

#[test]
fn selectors_guards_and_mapped_targets() {
    sandboxed(|sandbox| {
        let hardware = disks(
            sandbox,
            &[
                "small 300M nvme,serial=S3Z9",
                "large 500M nvme,serial=S4Z1",
                "osd 400M virtio-blk-pci,serial=OSD7",
                "stick 250M usb-storage",
                "disk 350M scsi-hd,wwn=0x5000c50015ea71ac,serial=MP1,share-rw=on",
            ],
        );
        let second_path = "-drive file=disk,format=raw,if=none,id=again,file.locking=off -device scsi-hd,wwn=0x5000c50015ea71ac,serial=MP1,drive=again";
        run_script(
            sandbox,
            &format!("-device qemu-xhci -device virtio-scsi-pci {hardware} {second_path}"),
            "
until test -e /dev/sdc; do sleep 1; done
glowplug disks
refused '2 disks match' -d transport=nvme
refused 'no disk matches' -d 'size<280M'
install -y -d smallest | grep 'serial S3Z9'
install -y -d transport=usb | grep '250.0 MiB'
install -y -d wwn=5000C50015EA71AC | grep 'serial MP1'
refused 'serial=OSD7  is /dev/vda' -d auto

echo bluestore block device > /dev/vda
refused 'holds Ceph data.*serial is OSD7' -d /dev/vda
install -y -d serial=OSD7; install -y -d /dev/vda --erase-data

install -d 'transport=nvme,size>400M'
install -y -d auto | grep 'serial S4Z1'
install -d /dev/disk/by-id/nvme-QEMU_NVMe_Ctrl_S3Z9 -y 2>&1 | grep \"S4Z1) has Flatcar's labels too\"
install -d serial=s3z9 --clear-other-installs
refused 'holds Ceph; the old install is on.*serial=S3Z9' -d /dev/vda --erase-data

lvm vgcreate -y pool /dev/vda; lvm lvcreate -Zn -L 300M -n guest pool
install -d /dev/pool/guest --read-back
sgdisk -p /dev/mapper/pool-guest | grep USR-A

paths=$(grep -l 5000c50015ea71ac /sys/block/sd*/device/wwid | cut -d/ -f4 | sed 's|.*|/dev/& 1|' | xargs)
dmsetup create mpatha --uuid mpath-35000c50015ea71ac --table \"0 716800 multipath 0 0 1 1 round-robin 0 2 1 $paths\"
install -d serial=MP1 | grep 'on /dev/dm-'
",
        );
        sandbox.assert_installed_with_config("small");
        sandbox.assert_installed_with_config("disk");
        assert!(sandbox.has_no_table("large"));
    });
}

#[test]
fn the_install_boots_config_makes_raid_and_luks_from_the_storage_initramfs() {
    sandboxed(|sandbox| {
        let _mirror = sandbox.serve_release();
        let hardware = format!(
            "{DISK} {}",
            disks(
                sandbox,
                &["one 100M nvme,serial=A", "two 100M nvme,serial=B"]
            )
        );
        let disk = |serial: &str| json!({"device": format!("/dev/disk/by-id/nvme-QEMU_NVMe_Ctrl_{serial}"), "wipeTable": true, "partitions": [{"label": serial}]});
        let mut storage = json!({
            "disks": [disk("A"), disk("B")],
            "raid": [{"name": "pair", "level": "raid1", "devices": ["/dev/disk/by-partlabel/A", "/dev/disk/by-partlabel/B"]}],
            "luks": [{"name": "vault", "device": "/dev/md/pair", "keyFile": {"source": "data:,sesame"}, "options": ["--pbkdf", "pbkdf2", "--pbkdf-force-iterations", "1000"]}],
            "filesystems": [{"device": "/dev/mapper/vault", "format": "ext4", "path": "/vault"}],
            "files": [{"path": "/vault/note", "contents": {"source": "data:,kept"}}],
        });
        sandbox.write(
            "mirror/install.ign",
            json!({"ignition": {"version": "3.3.0"}, "storage": storage}).to_string(),
        );
        let arguments = format!(
            "{FROM_MIRROR} glowplug.disk=/dev/vda flatcar.config.url=http://10.0.2.2:8080/install.ign"
        );
        sandbox
            .boot_installer(&format!("{hardware} {NIC}"), &arguments)
            .stops_with("the program mdadm is missing");
        assert!(sandbox.has_no_table("one") && sandbox.has_no_table("disk"));
        let console = sandbox
            .boot_initrd(
                &built("TOOLS").display().to_string(),
                &format!("-m 512 {hardware} {NIC}"),
                &arguments,
            )
            .installs();
        assert!(!console.contains("sesame"));
        // A second install finds the array, the volume and the filesystem, and adds a file.
        storage["files"][0]["path"] = "/vault/more".into();
        let again = json!({"ignition": {"version": "3.3.0"}, "storage": storage});
        sandbox.write("mirror/install.ign", again.to_string());
        let tools = built("TOOLS").display().to_string();
        let console = sandbox
            .boot_initrd(&tools, &format!("-m 512 {hardware} {NIC}"), &arguments)
            .installs();
        assert!(
            console.contains("Reuse:      the raid1 array pair")
                && console.contains("Reuse:      ext4")
        );
        sandbox.run_in_guest(
            &hardware,
            "
            mdadm --assemble --run /dev/md0 /dev/nvme0n1p1 /dev/nvme1n1p1
printf sesame | cryptsetup open --key-file - /dev/md0 vault
mount -t ext4 /dev/mapper/vault /mnt; grep kept /mnt/note; grep kept /mnt/more
glowplug install -y -d /dev/md/pair -f /none 2>&1 | grep 'vault is mounted'
",
        );
    });
}

#[test]
fn real_ignition_makes_the_same_table_and_udev_the_same_names() {
    sandboxed(|sandbox| {
        let others = disks(
            sandbox,
            &[
                "theirs 900M nvme,serial=T",
                "sata 9M ide-hd,bus=ahci.0,serial=Q1,wwn=0x5002538e40a0eb13",
            ],
        );
        sandbox.sh("truncate -s 4G disk; sgdisk -n 1:0:+50M -c 1:stays -n 2:0:+50M -c 2:goes -n 3:200M:+50M -c 3:grows -n 5:700M:+20M -c 5:remade theirs; cp theirs ours");
        let partitions = json!([
            {"number": 2, "shouldExist": false, "wipePartitionEntry": true},
            {"number": 3, "sizeMiB": 120, "resize": true},
            {"number": 5, "label": "new", "startMiB": 800, "sizeMiB": 0, "wipePartitionEntry": true},
            {"number": 7, "label": "sized", "sizeMiB": 33, "typeGuid": "A19D880F-05FC-4D3B-A006-743F0F84911E"},
            {"number": 8, "label": "rest"},
        ]);
        let config = |device: &str, partitions: &Value| json!({"ignition": {"version": "3.3.0"}, "storage": {"disks": [{"device": device, "partitions": partitions}]}});
        let mut ours = config(sandbox.path("ours").to_str().unwrap(), &partitions);
        let root = json!({"device": "/dev/disk/by-id/coreos-boot-disk", "partitions": [{"number": 9, "sizeMiB": 2048, "resize": true}]});
        ours["storage"]["disks"].as_array_mut().unwrap().push(root);
        let mut theirs = config("/dev/nvme0n1", &partitions);
        let report = "[Service]\nExecStart=sh -c 'udevadm settle; /oem/glowplug/glowplug disks --json | grep -o \"/dev/disk/[^\\\\\"]*\" | xargs echo OURS; \
            echo UDEV /dev/disk/by-id/* /dev/disk/by-path/*; echo ROOT $$(df -m --output=size /); sleep 1; poweroff -f'\n[Install]\nWantedBy=multi-user.target\n";
        theirs["systemd"] = json!({"units": [{"name": "report.service", "enabled": true, "contents": report}, {"name": "extend-filesystems.service", "mask": true}, {"name": "kubelet.service", "contents": "[Unit]"}, {"name": "glowplug-node.service", "contents": "[Unit]"}]});
        sandbox.write("ours.ign", ours.to_string());
        sandbox.write("theirs.ign", theirs.to_string());
        sandbox.write("node.yaml", "master_address: k8s\ncfssl: {servers: [ca]}");
        sandbox.sh(&format!("glowplug install -d disk -b {0}/assets/flatcar -k {0}/key.asc -i theirs.ign --snippet ours.ign --node-config node.yaml", built("STAND_IN").display()));

        let mut machine = sandbox.power_on(&format!("-m 1024 -drive file=disk,format=raw,if=none,id=disk -device virtio-blk-pci,drive=disk,serial=V1,bootindex=0 -device ahci,id=ahci {others} {NIC}"));
        let (links, udev) = (machine.expect("]: OURS "), machine.expect("]: UDEV "));
        let root: u32 = machine.expect("]: ROOT 1M-blocks ").parse().unwrap();
        machine.goes_off();
        assert!(root > 1900, "{root}");
        for link in udev
            .split(' ')
            .filter(|link| !link.contains("-part") && !link.contains("coreos"))
        {
            assert!(
                links.split(' ').any(|ours| ours == link),
                "{link} in {links}"
            );
        }
        let table = |disk: &str| sandbox.sh(&format!("sgdisk -p {disk} | sed -n '/^Number/,$p'"));
        assert_eq!(table("ours"), table("theirs"));
        assert_eq!(sandbox.partitions("ours").len(), 5);
    });
}
