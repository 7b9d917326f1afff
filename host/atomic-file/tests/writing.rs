//! What a reader finds after any mix of finished and failed writes.
#![cfg(unix)]

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use shardwright_atomic_file::{Draft, write_whole};

proptest! {
    #![proptest_config(Config {
        cases: 16, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default()
    })]

    #[test]
    fn a_file_has_the_last_finished_write_and_its_first_mode(writes in prop::collection::vec(any::<(Vec<u8>, bool)>(),
        1..5)) {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        let mut expected = b"first".to_vec();
        fs::write(&path, &expected).unwrap();
        fs::set_permissions(&path, Permissions::from_mode(0o600)).unwrap();
        for (bytes, fails) in writes {
            let written = write_whole(&path, |file| {
                file.write_all(&bytes)?;
                if fails { Err(io::Error::other("interrupted")) } else { Ok(()) }
            });
            prop_assert_eq!(written.is_err(), fails);
            if !fails {
                expected = bytes;
            }
            prop_assert_eq!(&fs::read(&path).unwrap(), &expected);
            prop_assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        }
        let taken = Draft::new(&path).unwrap().publish(false).unwrap_err();
        prop_assert_eq!(taken.kind(), io::ErrorKind::AlreadyExists);
        prop_assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    }
}
