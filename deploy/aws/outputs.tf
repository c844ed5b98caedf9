output "pool_options" {
  description = "The `options` of the pool."
  value = {
    region          = local.region
    subnets         = var.subnet_ids
    security_groups = [aws_security_group.workers.id]
    ssh_port        = var.ssh_port
  }
}

output "policy_arn" {
  description = "For the IAM user or role of a daemon outside EC2."
  value       = aws_iam_policy.daemon.arn
}

output "daemon_instance_profile" {
  description = "For a daemon's host on EC2."
  value       = aws_iam_instance_profile.daemon.name
}

output "daemon_role_arn" {
  description = "What the roles in `job_roles` must trust, for a daemon on EC2."
  value       = aws_iam_role.daemon.arn
}

output "daemon_security_group" {
  description = "For a daemon's host on EC2."
  value       = aws_security_group.daemon.id
}
