/// musl's allocator gives pages back to the kernel as soon as they are free, which costs a scan
/// thousands of system calls.
#[global_allocator]
static ALLOCATOR: dlmalloc::GlobalDlmalloc = dlmalloc::GlobalDlmalloc;

fn main() -> std::process::ExitCode {
    cgward::run(std::env::args_os()).into()
}
