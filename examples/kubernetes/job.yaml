# A training job that is restarted until it has finished, and resumes each time. This file has not been run.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  backoffLimit: 6
  podReplacementPolicy: Failed # the next pod starts only when this one has saved and gone
  podFailurePolicy:
    rules:
      - action: Ignore # an eviction does not count towards backoffLimit
        onPodConditions:
          - type: DisruptionTarget
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 180 # above torchrun's limit, which is above the Checkpointer's grace
      containers:
        - name: train
          image: your-image
          command: [torchrun, --standalone, --nproc-per-node=gpu, --shutdown-timeout=150, train.py, /runs/gpt]
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - { name: runs, mountPath: /runs }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - name: runs
          persistentVolumeClaim:
            claimName: runs
        - name: shm # a container's own 64 MB are too little for NCCL and for a loader's workers
          emptyDir: { medium: Memory }
