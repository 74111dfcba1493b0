fn main() -> std::process::ExitCode {
    cgward::run(std::env::args_os()).into()
}
