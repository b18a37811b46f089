//! From a pod's UID to its name, by the kubelet's `/var/log/pods/<namespace>_<name>_<UID>`.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::record::Pod;

/// How long a name is kept after its folder has gone.
const AFTERLIFE: Duration = Duration::from_secs(60);

pub struct Names {
    folder: PathBuf,
    pods: HashMap<String, (Pod, Instant)>,
}

impl Names {
    pub fn new(root: &Path) -> Self {
        Self {
            folder: root.join("var/log/pods"),
            pods: HashMap::new(),
        }
    }

    pub fn read(&mut self) {
        let now = Instant::now();
        for entry in fs::read_dir(&self.folder).into_iter().flatten().flatten() {
            let folder = entry.file_name().to_string_lossy().into_owned();
            let Some((namespace, (name, uid))) = folder
                .split_once('_')
                .and_then(|(first, rest)| Some((first, rest.rsplit_once('_')?)))
            else {
                continue;
            };
            let pod = Pod {
                namespace: Some(namespace.into()),
                name: Some(name.into()),
                uid: Some(uid.into()),
                ..Pod::default()
            };
            self.pods.insert(uid.into(), (pod, now));
        }
        self.pods.retain(|_, (_, seen)| now - *seen < AFTERLIFE);
    }

    pub fn pod(&self, uid: &str) -> Pod {
        self.pods.get(uid).map_or_else(
            || Pod {
                uid: Some(uid.into()),
                ..Pod::default()
            },
            |(pod, _)| pod.clone(),
        )
    }
}
