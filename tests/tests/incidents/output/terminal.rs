//! A real terminal: a tmux server of the test's own.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use dnsdrop_tests::{patience, wait_until};
use nix::unistd::Pid;
use tempfile::TempDir;

use super::stdout;

pub struct Terminal {
    folder: TempDir,
}

impl Terminal {
    /// Runs `command` at 80x24, in a new folder, and notes the terminal's settings before and after.
    pub fn start(command: &Command) -> Self {
        const SCRIPT: &str = r#"stty -g > before; sh -c 'echo $$ > pid; exec "$@"' - "$@"; status=$?
            stty -g > after; echo "exit status $status"; read line"#;
        let terminal = Self {
            folder: TempDir::new().unwrap(),
        };
        let mut tmux = terminal.tmux(&[
            "new-session",
            "-d",
            "-x",
            "80",
            "-y",
            "24",
            "sh",
            "-c",
            SCRIPT,
            "-",
        ]);
        stdout(
            tmux.current_dir(&terminal.folder)
                .env_remove("KUBECONFIG")
                .arg(command.get_program())
                .args(command.get_args()),
        );
        terminal
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(
            fs::read_to_string(self.path("pid"))
                .unwrap()
                .trim()
                .parse()
                .unwrap(),
        )
    }

    fn tmux(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new("tmux");
        command
            .args(["-u", "-f", "/dev/null", "-S"])
            .arg(self.path("socket"))
            .args(arguments);
        command
    }

    pub fn run(&self, arguments: &[&str]) -> String {
        stdout(&mut self.tmux(arguments))
    }

    /// Keys by their tmux names, such as `Enter`; anything else is typed.
    pub fn press(&self, keys: &[&str]) {
        self.run(&[&["send-keys", "--"], keys].concat());
    }

    pub fn screen(&self) -> String {
        self.run(&["capture-pane", "-p"])
    }

    /// Waits until the screen has all of `parts`, and returns it.
    #[track_caller]
    pub fn expect(&self, parts: &[&str]) -> String {
        let deadline = Instant::now() + patience();
        loop {
            let screen = self.screen();
            if parts.iter().all(|part| screen.contains(part)) {
                return screen;
            }
            assert!(Instant::now() < deadline, "no {parts:?} on\n{screen}");
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    /// Waits for a clean exit, and checks that the terminal is as it was.
    #[track_caller]
    pub fn expect_given_back(&self) {
        self.expect(&["exit status 0"]);
        assert_eq!(
            fs::read(self.path("before")).unwrap(),
            fs::read(self.path("after")).unwrap()
        );
        let modes = [
            "display-message",
            "-p",
            "#{alternate_on} #{mouse_any_flag} #{cursor_flag}",
        ];
        wait_until("the terminal's modes are reset", || {
            self.run(&modes) == "0 0 1\n"
        });
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.tmux(&["kill-server"]).output();
    }
}
