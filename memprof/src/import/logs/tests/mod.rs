mod job_logs;
mod nvidia_smi;
